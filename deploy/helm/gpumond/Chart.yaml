apiVersion: v2
name: gpumond
description: A GPU monitor that names the GPU which holds a job up
version: 0.1.0
