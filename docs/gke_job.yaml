# One run on a v6e-16 slice: four hosts of four chips. GKE tells each pod its place, and JAX reads that.
apiVersion: v1
kind: Service
metadata:
  name: recap
spec:
  clusterIP: None
  selector:
    job-name: recap
---
apiVersion: batch/v1
kind: Job
metadata:
  name: recap
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 40 # when one host stops, all four do, and their replacements resume together
  template:
    spec:
      subdomain: recap
      restartPolicy: Never
      serviceAccountName: SERVICE_ACCOUNT # one that may write to the bucket
      terminationGracePeriodSeconds: 300 # time to save
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 4x4
      containers:
        - name: recap
          image: IMAGE # Python 3.12 with recap-jax[tpu]
          command: [recap-jax, train, --config, hybrid_7b, --workdir, "gs://BUCKET/run"]
          ports:
            - containerPort: 8471 # the TPU runtime
            - containerPort: 8482 # JAX's coordinator
          resources:
            requests:
              google.com/tpu: 4
            limits:
              google.com/tpu: 4
