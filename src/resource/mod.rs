//! How a job describes what it needs: URIs, names, pins, manifests and Hadoop's properties.

mod declaration;
mod digest;
mod filter;
pub mod hadoop;
mod hub;
mod list;
pub mod manifest;
pub mod name;
mod uri;
mod version;

pub use declaration::{Declaration, FetchMode, INDEX_SUFFIX, Kind, Limits, Namespace, Visibility};
pub use digest::{DIRECTORY_DIGEST_PREFIX, is_digest};
pub use filter::{Filter, Selector};
pub use hub::HubAddress;
pub use list::split_list;
pub use uri::{
    Uri, child_url, decode_path, encode_name, has_login, is_under, is_web, redacted, sibling_url, source_name,
};
pub use version::{Doubt, Pin, Version, check_digest};
