//! Containers started by a runtime from what `container mounts` prints.
