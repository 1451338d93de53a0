"""The networks, their inputs, and Hugging Face model folders."""
