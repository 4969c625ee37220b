//! A resource as YARN describes it, turned into what sidefs must declare and link for the job to see no difference.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::Path;

use crate::error::{During, Fault, Result};
use crate::resource::{Declaration, FetchMode, Kind, Visibility, source_name};

/// Each resource comes form-encoded in a variable with this prefix, since other users could read an argument.
pub const VARIABLE_PREFIX: &str = "SIDEFS_YARN_ENTRY_";

/// YARN copies any other archive as a plain file. An index is of no use as one.
const UNPACKED_SUFFIXES: [&str; 6] = [".jar", ".zip", ".tar", ".tar.gz", ".tgz", crate::resource::INDEX_SUFFIX];

/// Decodes what Java's `URLEncoder` wrote.
pub fn decode(encoded: &str) -> String {
    percent_encoding::percent_decode_str(&encoded.replace('+', " ")).decode_utf8_lossy().into_owned()
}

pub fn declaration(encoded: &str, fetch: Option<FetchMode>) -> Result<Declaration> {
    let fields: HashMap<&str, &str> = encoded.split('&').filter_map(|field| field.split_once('=')).collect();
    let invalid = |key: &str| Fault::other(format!("A resource from the NodeManager has no valid `{key}`"));
    let field = |key: &str| fields.get(key).map(|value| decode(value)).ok_or_else(|| invalid(key));

    // YARN's wildcard is in the link's name. In the source, a star is a letter.
    let mut declared = Declaration::parse(&field("uri")?.replace('*', "%2A"), Kind::File, Path::new("/"))?;
    let source = source_name(&declared.uri.url).unwrap_or_default().to_ascii_lowercase();
    if field("type")? == "ARCHIVE" && UNPACKED_SUFFIXES.iter().any(|suffix| source.ends_with(suffix)) {
        declared.kind = Kind::Archive;
    }
    declared.visibility = match field("visibility")?.as_str() {
        // Only a ceiling: it is shared if the node can prove that anyone could read it.
        "PUBLIC" => None,
        "PRIVATE" => Some(Visibility::Private),
        "APPLICATION" => Some(Visibility::Application),
        _ => return Err(invalid("visibility")),
    };
    // YARN never compares sizes, so applications get away with stating wrong ones.
    declared.pin.mtime_ms = Some(field("mtime")?.parse().map_err(|_| invalid("mtime"))?);
    declared.state_fetch(fetch);
    Ok(Declaration { name: Some(field("name")?), from_hadoop: true, ..declared })
}

/// Links `name` in the current directory to the resource at `target`. A name such as `libjars/*` stands for all that
/// is in the resource, linked into the current directory itself.
pub fn link(name: &str, target: &Path) -> Result<()> {
    let linked = if name.rsplit('/').next() == Some("*") {
        fs_err::read_dir(target).and_then(|mut children| {
            children.try_for_each(|child| child.and_then(|it| replace_link(Path::new(&it.file_name()), &it.path())))
        })
    } else {
        replace_link(Path::new(name), target)
    };
    linked.during(|| format!("Cannot link `{name}`"))
}

/// Replaces any link at `path`, as YARN's `ln -sf` does, since a container that is launched again finds its old links.
fn replace_link(path: &Path, target: &Path) -> std::io::Result<()> {
    path.parent().into_iter().try_for_each(fs_err::create_dir_all)?;
    match fs_err::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => fs_err::os::unix::fs::symlink(target, path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(uri: &str) -> Result<Declaration> {
        declaration(&format!("name=a+b%26c&uri={uri}&type=ARCHIVE&visibility=PRIVATE&mtime=7"), None)
    }

    #[test]
    fn the_suffix_of_the_source_decides_whether_to_unpack() {
        for (source, kind) in [
            ("e.TGZ", Kind::Archive),
            ("e.tar.gz", Kind::Archive),
            ("e.tgz.sidefs", Kind::Archive),
            ("e.tar.xz", Kind::File),
        ] {
            let declared = archive(&format!("hdfs://c/{source}")).unwrap();
            assert_eq!((declared.kind, declared.pin.mtime_ms), (kind, Some(7)), "{source}");
            assert_eq!(declared.name.as_deref(), Some("a b&c"));
        }
    }

    #[test]
    fn a_star_in_the_source_is_no_wildcard() {
        let uri = archive("hdfs://c/a*.zip").unwrap().uri;
        assert_eq!((uri.wildcard(), source_name(&uri.url).as_deref()), (None, Some("a*.zip")));
    }

    #[test]
    fn a_broken_description_is_refused_by_its_field() {
        let fault = declaration("name=a&uri=hdfs://c/a&type=FILE&visibility=PUBLIC&mtime=x", None);
        assert!(fault.unwrap_err().message.contains("`mtime`"));
    }
}
