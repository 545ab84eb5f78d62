apiVersion: v1
kind: Pod
metadata:
  name: mig-pod
spec:
  restartPolicy: Never
  containers:
    - name: look
      image: busybox:1.37
      command: [nvidia-smi, -L]
      resources:
        limits: {nvidia.com/mig-1g.5gb: 1}
