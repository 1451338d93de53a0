#!/usr/bin/env bash
# Installs recap-jax on every host of a Cloud TPU slice, and runs one command on all of them.
#
#   TPU=my-slice ZONE=us-east5-b SOURCE=git+https://... docs/tpu_vm.sh train --config hybrid_7b --workdir gs://bucket/run
#
# The command outlives the connection, and each host logs to ~/recap.log. After a preemption, run this again.
set -euo pipefail

install="python3 -m pip install --quiet --user uv && ~/.local/bin/uv venv --allow-existing --python 3.12 ~/recap &&
  ~/.local/bin/uv pip install --quiet --python ~/recap $(printf %q "recap-jax[tpu] @ ${SOURCE:?}")"
run="nohup setsid ~/recap/bin/recap-jax $(printf '%q ' "$@") >> ~/recap.log 2>&1 < /dev/null &"

for command in "$install" "$run"; do
  gcloud compute tpus tpu-vm ssh "${TPU:?}" --zone="${ZONE:?}" --worker=all --command="$command"
done
