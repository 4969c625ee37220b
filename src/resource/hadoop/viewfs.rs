//! `viewfs:`, a mount table in the client's settings that leads to other file systems.

use std::collections::BTreeMap;

use url::Url;

use crate::error::{Fault, Result};
use crate::resource::decode_path;

const PREFIX: &str = "fs.viewfs.mounttable.";
/// Any of these may claim a path, so a table that has one is refused as a whole.
const UNSUPPORTED: [&str; 3] = ["linkRegex.", "linkNfly.", "linkMerge."];

/// The URL that `url` stands for.
pub fn resolve(url: &Url, settings: &BTreeMap<String, String>) -> Result<Url> {
    let table = table_name(url, settings);
    let prefix = format!("{PREFIX}{table}.");
    let path = String::from_utf8(decode_path(url.path())).map_err(|_| Fault::other("the path is not UTF-8"))?;
    let (wanted, written) = (names(&path), names(url.path()));
    if wanted.len() != written.len() || url.query().is_some() {
        return Err(Fault::other("it has an encoded `/` or a query").hint("Write a `?` in a name as `%3F`"));
    }

    let mut links = Vec::new();
    for (key, target) in settings.iter().filter_map(|(name, value)| Some((name.strip_prefix(&prefix)?, value))) {
        if UNSUPPORTED.iter().any(|kind| key.starts_with(kind)) {
            return Err(Fault::other(format!("`{prefix}{key}` is a kind of link that sidefs does not follow"))
                .hint("Write the URI that it leads to"));
        }
        let at_root = ["linkFallback", "linkMergeSlash"].contains(&key).then_some("/");
        links.extend(key.strip_prefix("link.").or(at_root).map(|source| (names(source), target)));
    }
    // A wildcard lists the directory that it is in.
    let listed = &wanted[..wanted.len() - usize::from(written.last().is_some_and(|name| name.contains('*')))];
    if let Some((inner, _)) = links.iter().find(|(source, _)| source.len() > listed.len() && source.starts_with(listed))
    {
        return Err(Fault::other(format!("`/{}` is mounted inside it", inner.join("/")))
            .hint("Name each mount point by itself"));
    }
    let above = links.iter().filter(|(source, _)| wanted.starts_with(source));
    let Some((source, target)) = above.max_by_key(|(source, _)| source.len()) else {
        return Err(Fault::other(format!("the mount table `{table}` has no link for it"))
            .hint("Point `HADOOP_CONF_DIR` at the cluster's `core-site.xml`"));
    };

    let mut resolved =
        Url::parse(target).map_err(|error| Fault::other(format!("its link to `{target}` is not a URI: {error}")))?;
    let rest: String = written[source.len()..].iter().flat_map(|name| ["/", name]).collect();
    resolved.set_path(&format!("{}{rest}", resolved.path().trim_end_matches('/')));
    Ok(resolved)
}

fn table_name(url: &Url, settings: &BTreeMap<String, String>) -> String {
    let default = settings.get("fs.defaultFS").and_then(|root| Url::parse(root).ok());
    let on_viewfs = [Some(url), default.as_ref()].into_iter().flatten().filter(|url| url.scheme() == "viewfs");
    let named = on_viewfs.filter_map(Url::host_str).find(|host| !host.is_empty());
    named.or(settings.get(&format!("{PREFIX}default.name.key")).map(String::as_str)).unwrap_or("default").to_owned()
}

fn names(path: &str) -> Vec<&str> {
    path.split('/').filter(|name| !name.is_empty()).collect()
}
