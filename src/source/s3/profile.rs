//! The AWS tools' `config` and `credentials` files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::error::{Cause, Result};
use crate::source::objects::variable;
use crate::user_files;

/// A nested setting is named as in `s3.addressing_style`.
type Section = BTreeMap<String, String>;

/// One profile, and the sections that it may refer to. Not `Debug`: they hold credentials.
#[derive(Default)]
pub struct Profile {
    pub name: String,
    /// By their headers in the `config` file, such as `profile default`.
    sections: BTreeMap<String, Section>,
}

/// A `credential_process`.
#[derive(Clone, serde::Serialize)]
pub struct Program {
    /// The profile that names it.
    pub profile: String,
    pub command_line: String,
    /// Its credentials only serve to assume a role.
    pub is_for_role: bool,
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
        let mut all = sections(config);
        let mut add = |name: &str, values: Section| all.entry(format!("profile {name}")).or_default().extend(values);
        let mut config = sections(config);
        for header in ["default", "profile default"] {
            add("default", config.remove(header).unwrap_or_default());
        }
        sections(credentials).into_iter().for_each(|(name, values)| add(&name, values));
        all.retain(|header, _| header.contains(' '));
        all.contains_key(&format!("profile {name}")).then(|| Self { name: name.to_owned(), sections: all })
    }

    /// A setting of the profile's `services` section wins over its own.
    pub fn get(&self, key: &str) -> Option<String> {
        let services = self.of(&self.name, "services").and_then(|name| self.value(&format!("services {name}"), key));
        services.or_else(|| self.of(&self.name, key))
    }

    /// The setting of this profile, or else of the first one that its role is assumed from.
    pub fn inherited(&self, key: &str) -> Option<String> {
        self.lineage().find_map(|name| self.of(&name, key))
    }

    /// The program that this profile's credentials begin with, unless something else comes before it.
    pub fn program(&self) -> Option<Program> {
        let is_for_role = self.of(&self.name, "role_arn").is_some();
        let has_keys =
            self.lineage().skip(is_for_role.into()).any(|name| self.of(&name, "aws_access_key_id").is_some());
        let profile = self.lineage().last()?;
        let others = ["credential_source", "web_identity_token_file", "sso_role_name"];
        let is_first = !has_keys && others.iter().all(|key| self.of(&profile, key).is_none());
        let command_line = self.of(&profile, "credential_process").filter(|_| is_first)?;
        Some(Program { profile, command_line, is_for_role })
    }

    /// The names of this profile and of those that its role is assumed from.
    fn lineage(&self) -> impl Iterator<Item = String> {
        let source = |name: &String| self.of(name, "role_arn").and(self.of(name, "source_profile"));
        // Profiles may name each other in a circle.
        std::iter::successors(Some(self.name.clone()), source).take(self.sections.len())
    }

    fn of(&self, profile: &str, key: &str) -> Option<String> {
        self.value(&format!("profile {profile}"), key)
    }

    fn value(&self, header: &str, key: &str) -> Option<String> {
        self.sections.get(header)?.get(key).filter(|value| !value.is_empty()).cloned()
    }

    /// Both files as one, for the library. Its own parser rejects much that the AWS CLI reads, such as indented keys.
    /// It is not told of programs.
    pub fn as_config(&self) -> String {
        let line = |(key, value): (&String, &String)| match key.split_once('.') {
            Some((_, inner)) => format!("  {inner} = {value}\n"),
            None => format!("{key} = {value}\n"),
        };
        let section = |(header, values): (&String, &Section)| {
            let is_nested_well = |key: &str| key.split_once('.').is_none_or(|(outer, _)| values.contains_key(outer));
            let lines = values
                .iter()
                .filter(|(key, _)| !matches!(key.as_str(), "" | "credential_process") && is_nested_well(key))
                .map(line);
            format!("[{header}]\n{}", lines.collect::<String>())
        };
        self.sections.iter().map(section).collect()
    }
}

fn read(variable_name: &str, file_name: &str) -> Result<String> {
    let usual = || Some(PathBuf::from(variable("HOME")?).join(".aws").join(file_name));
    // As for the AWS tools, a file that cannot even be seen is absent.
    let named = variable(variable_name).map(PathBuf::from);
    let is_refused = named.is_some() && user_files::is_root_unknown();
    let path = named.or_else(usual).filter(|path| is_refused || user_files::is_file(path));
    path.map_or(Ok(String::new()), |path| user_files::read(&path))
}

/// This dialect nests settings by indenting them under an empty one, which INI parsers do not keep apart.
fn sections(text: &str) -> BTreeMap<String, Section> {
    let (mut all, mut current, mut parent) = (BTreeMap::new(), None::<&mut Section>, None::<(usize, String)>);
    for raw in text.lines() {
        let line = without_comment(raw).trim();
        let indent = raw.len() - raw.trim_start().len();
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let words: Vec<_> = header.split_whitespace().map(|word| word.trim_matches('"')).collect();
            (current, parent) = (Some(all.entry(words.join(" ")).or_default()), None);
        } else if let (Some(values), Some((key, value))) = (&mut current, line.split_once('=')) {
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
    all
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
            Profile::parse("a", &String::from_utf8_lossy(bytes), "").map(|it| it.as_config()).is_some()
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
