from recap_jax.cli import main

main()
