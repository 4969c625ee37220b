//! One page of a container's blobs.

use jiff::Timestamp;
use roxmltree::Node;

use crate::error::Result;
use crate::resource::{Version, decode_path};
use crate::source::objects::listing::{Key, Page, field, invalid};
use crate::source::objects::version;

/// The metadata of an empty blob that stands for a directory.
pub const FOLDER_MARK: &str = "hdi_isfolder";

pub fn read(root: Node, location: &str) -> Result<Page> {
    let blobs = child(root, "Blobs").filter(|_| root.has_tag_name("EnumerationResults"));
    let blobs = blobs.ok_or_else(|| invalid("it is not an `EnumerationResults`"))?;
    let keys = blobs.children().filter(Node::is_element).map(|node| key(node, location)).collect::<Result<_>>()?;
    Ok(Page { keys, token: field(root, "NextMarker") })
}

fn child<'a, 'x>(node: Node<'a, 'x>, tag: &str) -> Option<Node<'a, 'x>> {
    node.children().find(|it| it.tag_name().name().eq_ignore_ascii_case(tag))
}

fn key(node: Node, location: &str) -> Result<Key> {
    // XML cannot carry every character of a name.
    let name = child(node, "Name").and_then(|name| match name.attribute("Encoded") {
        Some("true") => String::from_utf8(decode_path(name.text()?)).ok(),
        _ => name.text().map(str::to_owned),
    });
    let name = name.ok_or_else(|| invalid("a name is missing or not UTF-8"))?;
    if node.has_tag_name("BlobPrefix") {
        return Ok((name, Version::default()));
    }
    let inner = |outer: &str, tag: &str| child(child(node, outer)?, tag)?.text();
    let size = inner("Properties", "Content-Length").and_then(|size| size.parse().ok());
    let size = size.ok_or_else(|| invalid("a blob has no size"))?;
    let mtime = inner("Properties", "Last-Modified").and_then(|time| httpdate::parse_http_date(time).ok());
    let (mtime, etag) = (mtime.and_then(|time| Timestamp::try_from(time).ok()), inner("Properties", "Etag"));
    let is_directory = inner("Properties", "ResourceType") == Some("directory")
        || inner("Metadata", FOLDER_MARK).is_some_and(|mark| mark.eq_ignore_ascii_case("true"));
    let name = if is_directory && !name.ends_with('/') { name + "/" } else { name };
    Ok((name, version::of_listed(location, size, mtime, etag.map(str::to_owned))))
}
