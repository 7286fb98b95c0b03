# Builds and installs nv_peer_mem. docs/building.md lists the targets and variables.

.DEFAULT_GOAL := all

-include tests/rig.mk
-include scripts/package.mk
