# As an operator might keep it: three documents of v1beta3, in any order.
apiVersion: kubeadm.k8s.io/v1beta3
kind: JoinConfiguration
controlPlane:
discovery:
  bootstrapToken:
    apiServerEndpoint: 10.77.0.1:6443
    token: abcdef.0123456789abcdef
    unsafeSkipCAVerification: true
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
kubernetesVersion: stable
controlPlaneEndpoint: 10.77.0.1
podSubnet: 10.200.0.0/16
apiServer:
  certSANs: ["*.API.example"]
  extraArgs:
    event-ttl: 2h
controllerManager:
  extraArgs:
etcd:
  local:
    extraArgs:
      quota-backend-bytes: 4294967296
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: InitConfiguration
bootstrapTokens:
  - ttl: 1h0m0s
localAPIEndpoint:
  advertiseAddress: 0.0.0.0
nodeRegistration:
  name: first
  taints: []
  kubeletExtraArgs:
    node-labels: rack=a1
