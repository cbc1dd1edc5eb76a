"""Starts nvitop-exporter on loopback. Left alone, it opens a socket to an outside address
to guess its host name."""

import sys

import nvitop_exporter.cli
import nvitop_exporter.utils

nvitop_exporter.cli.get_ip_address = nvitop_exporter.utils.get_ip_address = lambda: "127.0.0.1"
sys.argv[1:1] = ["--bind-address", "127.0.0.1"]
sys.exit(nvitop_exporter.cli.main())
