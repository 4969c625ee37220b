//! Jobs on a real YARN.
