//! Which files of a directory appear: `--include` and `--exclude`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

use super::decode_path;
use crate::error::{Fault, Result, printable};

const MAX_GLOBS: usize = 1024;
const MAX_GLOB_BYTES: usize = 1024;
/// A filter is hashed, and sent to a worker, once for each of a wildcard's matches.
const MAX_FILTER_BYTES: usize = 16 << 10;

/// The globs as they were typed. Each is read as a line of `.gitignore` is. Copies share them, since a wildcard
/// makes one for each match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Filter {
    /// If there are none, everything is included.
    pub include: Arc<[String]>,
    pub exclude: Arc<[String]>,
}

/// A filter that is ready for use.
pub struct Selector {
    include: GlobSet,
    exclude: GlobSet,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    /// It only parses the globs, so it is cheap whatever they are.
    pub fn check(&self) -> Result<()> {
        if self.include.len() + self.exclude.len() > MAX_GLOBS {
            return Err(Fault::other(format!("there are more globs than the limit of {MAX_GLOBS}")));
        }
        let globs = || self.include.iter().chain(&*self.exclude);
        if globs().map(String::len).sum::<usize>() > MAX_FILTER_BYTES {
            return Err(Fault::other(format!(
                "the globs are longer than the limit of {MAX_FILTER_BYTES} bytes in all"
            )));
        }
        globs().try_for_each(|text| parse(text).map(drop))
    }

    pub fn selector(&self) -> Result<Selector> {
        let compile = |texts: &[String]| {
            let mut set = GlobSetBuilder::new();
            for text in texts {
                for glob in parse(text)? {
                    set.add(glob);
                }
            }
            set.build().map_err(Fault::other)
        };
        Ok(Selector { include: compile(&self.include)?, exclude: compile(&self.exclude)? })
    }
}

/// The globs that match what `text` names and all that is under it. A directory's path ends in a slash.
fn parse(text: &str) -> Result<Vec<Glob>> {
    if text.len() > MAX_GLOB_BYTES {
        return Err(Fault::other(format!("a glob is longer than the limit of {MAX_GLOB_BYTES} bytes")));
    }
    let invalid =
        |why: &dyn std::fmt::Display| Fault::other(format!("`{}` is not a valid glob: {why}", printable(text)));
    let body = text.trim_end_matches('/');
    let anywhere = if body.contains('/') { "" } else { "**/" };
    let body = body.strip_prefix("./").unwrap_or(body).trim_start_matches('/');
    if body.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(invalid(&"it has an empty, `.` or `..` part"));
    }
    let endings: &[&str] = if text.ends_with('/') { &["/**"] } else { &["", "/**"] };
    let build = |ending| GlobBuilder::new(&format!("{anywhere}{body}{ending}")).literal_separator(true).build();
    endings.iter().map(|ending| build(ending).map_err(|error| invalid(error.kind()))).collect()
}

impl Selector {
    /// `encoded` is a percent-encoded path within the directory.
    pub fn selects(&self, encoded: &str, is_directory: bool) -> bool {
        (self.include.is_empty() || matches(&self.include, encoded, is_directory))
            && !self.excludes(encoded, is_directory)
    }

    pub fn excludes(&self, encoded: &str, is_directory: bool) -> bool {
        matches(&self.exclude, encoded, is_directory)
    }
}

fn matches(globs: &GlobSet, encoded: &str, is_directory: bool) -> bool {
    let mut path = decode_path(encoded);
    // No real name has this byte, so it stands for whatever might be in the directory.
    path.extend_from_slice(if is_directory { b"/\0" } else { b"" });
    globs.is_match(Path::new(OsStr::from_bytes(&path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATHS: [&str; 7] = ["a.json", "b%20c.bin", "onnx/", "onnx/a.json", "onnx/x/m.bin", "sub/onnx", "%FF.bin"];

    fn selected(include: &[&str], exclude: &[&str]) -> String {
        let owned = |texts: &[&str]| texts.iter().map(|text| text.to_string()).collect();
        let selector = Filter { include: owned(include), exclude: owned(exclude) }.selector().unwrap();
        let selects = |path: &&str| selector.selects(path.trim_end_matches('/'), path.ends_with('/'));
        PATHS.into_iter().filter(selects).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn globs_are_read_as_in_gitignore() {
        for (glob, expected) in [
            ("*.json", "a.json onnx/a.json"),
            ("/*.json", "a.json"),
            ("./a.json", "a.json"),
            ("*.bin", "b%20c.bin onnx/x/m.bin %FF.bin"),
            ("b c.{bin,pt}", "b%20c.bin"),
            ("onnx", "onnx/ onnx/a.json onnx/x/m.bin sub/onnx"),
            ("onnx/", "onnx/ onnx/a.json onnx/x/m.bin"),
            ("onnx/*", "onnx/ onnx/a.json onnx/x/m.bin"),
            ("onnx/*.bin", ""),
            ("onnx/**/*.bin", "onnx/x/m.bin"),
        ] {
            assert_eq!(selected(&[glob], &[]), expected, "{glob}");
        }
    }

    #[test]
    fn a_filter_is_small_and_its_copies_share_it() {
        let of = |count| Filter { include: vec!["a".repeat(1000); count].into(), ..Filter::default() };
        let filter = of(16);
        assert!(filter.check().is_ok() && of(17).check().is_err());
        assert_eq!(filter.clone().include.as_ptr(), filter.include.as_ptr());
    }

    #[test]
    fn an_exclusion_wins() {
        assert_eq!(selected(&["*.json", "sub"], &["/onnx"]), "a.json sub/onnx");
        assert_eq!(selected(&[], &["*.bin", "*.json"]), "onnx/ sub/onnx");
    }

    #[test]
    fn a_glob_that_can_match_nothing_is_refused() {
        for glob in ["", "/", "../a", "a//b", "[a", "{a", &"a".repeat(2000)] {
            assert!(Filter { include: [glob.to_owned()].into(), ..Filter::default() }.check().is_err(), "{glob}");
        }
    }
}
