//! Mount tables in the client's settings, which lead to other file systems: those of `viewfs:`, and those laid over
//! another scheme.

use std::collections::BTreeMap;

use url::Url;

use crate::error::{During, Fault, Result};
use crate::resource::{decode_path, redacted};

const PREFIX: &str = "fs.viewfs.mounttable.";
/// Any of these may claim a path, so a table that has one is refused as a whole.
const UNSUPPORTED: [&str; 3] = ["linkRegex.", "linkNfly.", "linkMerge."];
/// The classes that give an ordinary scheme mount tables.
const OVERLOADS: [&str; 2] = [".ViewDistributedFileSystem", ".ViewFileSystemOverloadScheme"];

/// The URL that a `viewfs:` URL stands for.
pub fn resolve(url: &Url, settings: &BTreeMap<String, String>) -> Result<Url> {
    follow(url, &table_name(url, settings), settings)
}

/// Where `url` leads if its scheme is overloaded and its host has a mount table.
///
/// The target may be on that same host and must not be looked up again. So this is asked whenever a source is opened,
/// and the URI that is stored or written to a manifest stays as it was.
pub fn mount_target(url: &Url, settings: &BTreeMap<String, String>) -> Result<Option<Url>> {
    let scheme = url.scheme();
    let class = settings.get(&format!("fs.{scheme}.impl"));
    if !class.is_some_and(|class| OVERLOADS.iter().any(|name| class.ends_with(name))) {
        return Ok(None);
    } else if settings.contains_key(&format!("{PREFIX}path")) {
        return Err(Fault::other(format!("sidefs does not load the mount tables that `{PREFIX}path` names"))
            .hint("Put their links into `core-site.xml`, and leave that setting out"));
    }
    let ignores_port = settings.get("fs.viewfs.ignore.port.in.mount.table.name");
    let has_port = ignores_port.is_some_and(|value| value.eq_ignore_ascii_case("false"));
    let table = if has_port { url.authority() } else { url.host_str().unwrap_or_default() };
    let links = format!("{PREFIX}{table}.link");
    if !settings.keys().any(|name| name.starts_with(&links)) {
        return Ok(None);
    }
    let target = follow(url, table, settings).during(|| "cannot follow its mount table")?;
    if target.scheme() != scheme {
        return Err(Fault::other(format!("its mount table leads away from `{scheme}:`, to `{}`", redacted(&target)))
            .hint("Write that URI instead"));
    }
    Ok(Some(target))
}

fn follow(url: &Url, table: &str, settings: &BTreeMap<String, String>) -> Result<Url> {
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
