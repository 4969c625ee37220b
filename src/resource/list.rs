//! Comma lists of resources, in which a web URL may have commas of its own.

use std::io::ErrorKind;
use std::path::Path;

use url::Url;

use super::{Uri, is_web, redacted};

/// A comma after a web URL that has no `#name` yet belongs to that URL, unless a resource follows it. `warn` is told
/// where the other reading is likely too.
pub fn split_list(list: &str, base: &Path, mut warn: impl FnMut(String)) -> Vec<String> {
    let mut items: Vec<String> = Vec::new();
    for piece in list.split(',') {
        let open = items.last_mut().and_then(|last| Some((unnamed_web_url(last)?, last)));
        let Some((url, last)) = open else {
            items.push(piece.to_owned());
            continue;
        };
        let shown = redacted(&url);
        if may_be_resource(piece, base) {
            if url.query().is_some() && piece.starts_with(char::is_alphanumeric) && !Uri::has_scheme(piece) {
                warn(format!(
                    "The comma after `{shown}` ends it, since a local file follows: write `%2C` if it should not"
                ));
            }
            items.push(piece.to_owned());
        } else {
            if looks_like_a_file(piece) {
                warn(format!("The comma after `{shown}` is taken as part of it, since no such local file follows"));
            }
            *last = format!("{last},{piece}");
        }
    }
    items
}

fn unnamed_web_url(item: &str) -> Option<Url> {
    Url::parse(item).ok().filter(|url| is_web(url) && url.fragment().is_none())
}

/// What is written as a path counts even if it is missing, so that the error is about that file.
fn may_be_resource(piece: &str, base: &Path) -> bool {
    if piece.is_empty() || ["/", "./", "../", "~/", " "].iter().any(|start| piece.starts_with(start)) {
        return true;
    }
    let path = base.join(piece.rsplit_once('#').map_or(piece, |(path, _)| path).trim());
    let is_wildcard = path.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'*'));
    let is_absent = |error: std::io::Error| error.kind() != ErrorKind::PermissionDenied;
    Uri::has_scheme(piece)
        || !path.parent().filter(|_| is_wildcard).unwrap_or(&path).symlink_metadata().is_err_and(is_absent)
}

fn looks_like_a_file(piece: &str) -> bool {
    let path = piece.split('#').next().unwrap_or_default();
    !path.contains(['=', '&', '?'])
        && path.rsplit_once('.').is_some_and(|(_, extension)| extension.starts_with(char::is_alphabetic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_stays_in_a_url_unless_a_resource_follows() {
        let base = tempfile::tempdir().unwrap();
        std::fs::write(base.path().join("here.txt"), "").unwrap();
        for (list, items, warnings) in [
            ("http://h/rows?columns=a,b,c#f,here.txt", "http://h/rows?columns=a,b,c#f | here.txt", 0),
            ("http://h/w_1,h_2/f?box=1.5,2.5,s3://b/k", "http://h/w_1,h_2/f?box=1.5,2.5 | s3://b/k", 0),
            ("http://h/a,here.txt#b,http://h/c,*.txt", "http://h/a | here.txt#b | http://h/c | *.txt", 0),
            ("http://h/a#a,absent,http://h/b,./absent", "http://h/a#a | absent | http://h/b | ./absent", 0),
            ("s3://b/a,absent,http://h/b,", "s3://b/a | absent | http://h/b | ", 0),
            ("http://h/a?secret,here.txt", "http://h/a?secret | here.txt", 1),
            ("http://h/a?secret,mistyped.txt", "http://h/a?secret,mistyped.txt", 1),
        ] {
            let mut said = Vec::new();
            assert_eq!(split_list(list, base.path(), |warning| said.push(warning)).join(" | "), items);
            assert_eq!(said.len(), warnings, "{list}");
            assert!(said.iter().all(|warning| warning.contains("comma") && !warning.contains("secret")));
        }
    }
}
