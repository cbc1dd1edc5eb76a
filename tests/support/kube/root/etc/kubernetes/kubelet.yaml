apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
authentication: {x509: {clientCAFile: /etc/kubernetes/ca.crt}}
tlsCertFile: /etc/kubernetes/node.crt
tlsPrivateKeyFile: /etc/kubernetes/node.key
resolvConf: ""
clusterDNS: [10.0.2.130] # nothing answers there, but without one each pod draws a warning
makeIPTablesUtilChains: false
runtimeRequestTimeout: 10m
imageGCHighThresholdPercent: 100 # nothing could be pulled again
evictionHard: {memory.available: 50Mi}
