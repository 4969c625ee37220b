//! The AWS tools' `config` and `credentials` files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::error::{Cause, Result};
use crate::text;

/// One profile's settings. Not `Debug`: they hold credentials.
#[derive(Default)]
pub struct Profile {
    pub name: String,
    values: BTreeMap<String, String>,
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Profile {
    /// The profile that the environment selects, as its files are now.
    pub fn load() -> Result<Self> {
        let chosen = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
        let name = chosen.unwrap_or_else(|| "default".to_owned());
        let (config, credentials) =
            (read("AWS_CONFIG_FILE", "config")?, read("AWS_SHARED_CREDENTIALS_FILE", "credentials")?);
        Self::parse(&name, &config, &credentials).ok_or_else(|| {
            Cause::Refused
                .fault(format!("the AWS profile `{name}` does not exist"))
                .hint("Add it to `~/.aws/credentials` or `~/.aws/config`, or unset `AWS_PROFILE`")
        })
    }

    fn parse(name: &str, config: &str, credentials: &str) -> Option<Self> {
        let plain = (name == "default").then(|| section(config, name)).flatten();
        let sections = [plain, section(config, &format!("profile {name}")), section(credentials, name)];
        let exists = name == "default" || sections.iter().any(Option::is_some);
        let mut values: BTreeMap<_, _> = sections.into_iter().flatten().flatten().collect();
        let services = values.get("services").and_then(|services| section(config, &format!("services {services}")));
        values.extend(services.into_iter().flatten());
        exists.then(|| Self { name: name.to_owned(), values })
    }

    /// A nested setting is named as in `s3.addressing_style`.
    pub fn get(&self, key: &str) -> Option<String> {
        self.values.get(key).filter(|value| !value.is_empty()).cloned()
    }
}

fn read(variable_name: &str, file_name: &str) -> Result<String> {
    let usual = || Some(PathBuf::from(variable("HOME")?).join(".aws").join(file_name));
    // As for the AWS tools, a file that cannot even be seen is absent.
    let path = variable(variable_name).map(PathBuf::from).or_else(usual).filter(|path| path.is_file());
    path.map_or(Ok(String::new()), |path| text::read_file(&path))
}

/// This dialect nests settings by indenting them under an empty one, which INI parsers do not keep apart.
fn section(text: &str, wanted: &str) -> Option<BTreeMap<String, String>> {
    let (mut values, mut inside, mut parent) = (None, false, None::<(usize, String)>);
    for raw in text.lines() {
        let line = without_comment(raw).trim();
        let indent = raw.len() - raw.trim_start().len();
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            inside = header.split_whitespace().map(|word| word.trim_matches('"')).eq(wanted.split_whitespace());
            parent = None;
            if inside {
                values.get_or_insert_with(BTreeMap::new);
            }
        } else if let (true, Some(values), Some((key, value))) = (inside, &mut values, line.split_once('=')) {
            let (key, value) = (key.trim().to_ascii_lowercase(), value.trim().to_owned());
            match &parent {
                Some((depth, outer)) if indent > *depth => values.insert(format!("{outer}.{key}"), value),
                _ => {
                    parent = value.is_empty().then(|| (indent, key.clone()));
                    values.insert(key, value)
                }
            };
        }
    }
    values
}

fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices(['#', ';']).map(|(at, _)| &line[..at]);
    marks.find(|before| before.is_empty() || before.ends_with([' ', '\t'])).unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_file_makes_the_parser_panic() {
        let sample = b"[profile a] # note\nservices = s\ns3 =\n  key = value ; note\n[services s]\ns3 =\n  url = x\n";
        crate::fuzz::fuzz(sample, &[b"[", b"]", b"=", b" #", b"\n ", "é".as_bytes()], |bytes| {
            Profile::parse("a", &String::from_utf8_lossy(bytes), "").is_some()
        });
    }

    #[test]
    fn both_files_and_nested_settings_make_a_profile() {
        let config = "[profile  work] # mine\r\nregion = a ; old\r\ns3 =\r\n  addressing_style = path\r\n\
                      services = own\r\naws_access_key_id = loses\r\n[work]\r\nregion = b\r\n\
                      [services own]\r\ns3 =\r\n  endpoint_url = http://x/#y\r\nsts =\r\n  endpoint_url = other\r\n";
        let profile = Profile::parse("work", config, "[work]\n# region = c\nAWS_ACCESS_KEY_ID=a=b\n").unwrap();
        let values = ["region", "s3.addressing_style", "s3.endpoint_url", "aws_access_key_id"];
        assert_eq!(values.map(|key| profile.get(key).unwrap()), ["a", "path", "http://x/#y", "a=b"]);
        assert_eq!(profile.get("endpoint_url"), None);
        assert!(Profile::parse("other", config, "").is_none());
    }
}
