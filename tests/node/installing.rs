//! Mount helpers, the package and `doctor`.
