//! Hadoop's cache properties, from `job.xml` and `-D`.

mod viewfs;
mod xml;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub use self::viewfs::mount_target;
use super::{Declaration, Kind, Limits, Uri, Visibility, source_name};
use crate::error::{During, Fault, Result};
use crate::text;

const OLD_PREFIXES: [(&str, &str); 2] =
    [("mapred.cache.", "mapreduce.job.cache."), ("mapred.job.classpath.", "mapreduce.job.classpath.")];
const MISSPELLINGS: [&str; 2] = ["mapred.cache.file", "mapred.cache.archive"];
/// What Hadoop unpacks from a job jar unless told otherwise.
const JOB_JAR_PATTERN: &str = "(?:classes/|lib/).*";
/// Where packaged distributions keep the site files. Their `hadoop` script knows that, so their users set no variable.
const USUAL_DIRECTORY: &str = "/etc/hadoop/conf";
/// A variable that the site files refer to reaches a worker under this prefix, where it can mean nothing else.
pub const FORWARDED_PREFIX: &str = "SIDEFS_HADOOP_ENV_";
const MAX_SUBSTITUTIONS: usize = 1000;
const MAX_VALUE_BYTES: usize = 16 << 20;

/// Every value given for each property, in order, under its current name.
#[derive(Default)]
pub struct Properties {
    values: HashMap<String, Vec<String>>,
    /// The names whose values no later file may change.
    finals: HashSet<String>,
    pub warnings: Vec<String>,
}

impl Properties {
    /// `core-site.xml` and `hdfs-site.xml`, from `HADOOP_CONF_DIR`, or else under `HADOOP_HOME`, or else the usual ones.
    pub fn from_site_files() -> Result<Self> {
        let mut properties = Self::default();
        for path in site_files() {
            properties.add(xml::Contents::read(&path)?);
        }
        Ok(properties)
    }

    /// This process's variables that the values refer to, under the names by which a worker finds them.
    pub fn forwarded_variables(&self) -> BTreeMap<String, String> {
        let references = self.values.values().flatten().flat_map(|value| value.split("${env.").skip(1));
        let names = references.filter_map(|rest| Some(split_variable(rest.split(['}', '$']).next()?).0));
        names.filter_map(|name| Some((format!("{FORWARDED_PREFIX}{name}"), std::env::var(name).ok()?))).collect()
    }

    pub fn from_pairs(pairs: &BTreeMap<String, String>) -> Self {
        Self {
            values: pairs.iter().map(|(name, value)| (name.clone(), vec![value.clone()])).collect(),
            ..Self::default()
        }
    }

    /// The properties that bear on reaching a source.
    pub fn source_settings(&self) -> BTreeMap<String, String> {
        let wanted = |name: &&String| {
            ["fs.", "dfs.", "hadoop.security.", "hadoop.rpc.", "ipc."].iter().any(|it| name.starts_with(it))
        };
        self.values.keys().filter(wanted).filter_map(|name| Some((name.clone(), self.last(name).ok()??))).collect()
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let contents = xml::Contents::read(path)?;
        if !contents.has_usual_root {
            return Err(Fault::other("its root element is not `<configuration>`"))
                .during(|| format!("Invalid Hadoop configuration `{}`", path.display()));
        }
        self.add(contents);
        Ok(())
    }

    fn add(&mut self, contents: xml::Contents) {
        let mut accepted = Vec::new();
        for xml::Property { name, value, is_final } in contents.properties {
            let name = self.current_name(&name);
            accepted.extend(value.filter(|_| !self.finals.contains(&name)).map(|value| (name.clone(), value)));
            self.finals.extend(is_final.then_some(name));
        }
        // Hadoop writes some properties under both of their names; that is one value, not a repeat. The last one stays.
        let mut seen = HashSet::new();
        let distinct: Vec<_> = accepted.iter().rev().filter(|pair| seen.insert(*pair)).collect();
        for (name, value) in distinct.into_iter().rev().cloned() {
            self.values.entry(name).or_default().push(value);
        }
    }

    pub fn add_definition(&mut self, definition: &str) -> Result<()> {
        let (name, value) =
            definition.split_once('=').ok_or_else(|| Fault::other(format!("`-D {definition}` is not `key=value`")))?;
        let name = self.current_name(name.trim());
        self.values.entry(name).or_default().push(value.to_owned());
        Ok(())
    }

    fn current_name(&mut self, name: &str) -> String {
        if MISSPELLINGS.contains(&name) {
            self.warnings.push(format!("Hadoop ignores `{name}`; sidefs takes it as `{name}s`"));
            return self.current_name(&format!("{name}s"));
        }
        match name {
            "fs.default.name" => "fs.defaultFS".to_owned(),
            "mapred.jar" => "mapreduce.job.jar".to_owned(),
            _ => OLD_PREFIXES
                .iter()
                .find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?)))
                .unwrap_or_else(|| name.to_owned()),
        }
    }

    /// Replaces `${name}` by another property or `${env.NAME}` by a variable, innermost first. Anything else stays
    /// as written.
    fn expand(&self, value: &str) -> Result<String> {
        let mut value = value.trim().to_owned();
        for _ in 0..MAX_SUBSTITUTIONS {
            let known = value.match_indices("${").find_map(|(start, _)| {
                let name = reference_at(&value, start)?;
                let replacement = match (name.strip_prefix("env."), self.values.get(name)) {
                    (_, Some(values)) => values.last()?.trim().to_owned(),
                    (Some(reference), _) => variable_value(reference)?,
                    _ => (name == "user.name").then(user_name)?,
                };
                Some((start..start + name.len() + 3, replacement))
            });
            match known {
                None => return Ok(value),
                Some(_) if value.len() > MAX_VALUE_BYTES => break,
                Some((range, replacement)) => value.replace_range(range, &replacement),
            }
        }
        Err(Fault::other("A property's `${...}` references never end"))
    }

    fn last(&self, name: &str) -> Result<Option<String>> {
        let value = self.values.get(name).and_then(|values| values.last());
        Ok(value.map(|value| self.expand(value)).transpose()?.filter(|value| !value.is_empty()))
    }

    /// The items of every value given, since repeats add up.
    fn list(&self, name: &str) -> Result<Vec<String>> {
        let mut items = Vec::new();
        for value in self.values.get(name).into_iter().flatten() {
            let value = self.expand(value)?;
            if !value.is_empty() {
                items.extend(value.split(',').map(|item| item.trim().to_owned()));
            }
        }
        Ok(items)
    }

    /// A list that is matched by position with `length` URIs, or absent.
    fn column<T: FromStr>(&self, name: &str, length: usize) -> Result<Vec<Option<T>>> {
        let items = self.list(name)?;
        if items.is_empty() {
            return Ok(std::iter::repeat_with(|| None).take(length).collect());
        }
        if items.len() != length {
            let (values, uris) = (text::count(items.len(), "value"), text::count(length, "URI"));
            return Err(Fault::other(format!("`{name}` has {values} for {uris}")));
        }
        items.iter().map(|item| parse_value(name, item).map(Some)).collect()
    }

    /// The default file system, unless that is the local one.
    fn default_fs(&self) -> Result<Option<String>> {
        let root = match self.last("fs.defaultFS")? {
            None => Self::from_site_files()?.last("fs.defaultFS")?,
            root => root,
        };
        Ok(root.filter(|root| !root.starts_with("file:")))
    }

    /// Gives `hdfs:///path` the default file system's host, and replaces a `viewfs:` URI by its target, so that each
    /// means the same on every node.
    pub fn qualify(&self, uri: &mut Uri) -> Result<()> {
        if uri.url.scheme() == "viewfs" {
            let mut settings = Self::from_site_files()?.source_settings();
            settings.extend(self.source_settings());
            uri.url = viewfs::resolve(&uri.url, &settings).during(|| format!("Cannot resolve `{uri}`"))?;
        }
        if !uri.url.scheme().ends_with("hdfs") || uri.url.host_str().is_some_and(|host| !host.is_empty()) {
            return Ok(());
        }
        let root = self.default_fs()?.and_then(|root| url::Url::parse(&root).ok());
        let Some(mut qualified) = root.filter(|root| root.scheme() == uri.url.scheme()) else {
            return Err(Fault::other(format!(
                "`{uri}` names no host, and `fs.defaultFS` is no `{}` URI",
                uri.url.scheme()
            ))
            .hint("Set `HADOOP_CONF_DIR`, or write the name node into the URI"));
        };
        qualified.set_path(uri.url.path());
        uri.url = qualified;
        Ok(())
    }

    /// As [`Self::qualify`]. The entry keeps its name, though a mount point's target may have another.
    pub fn qualify_source(&self, declaration: &mut Declaration) -> Result<()> {
        let name = source_name(&declaration.uri.url);
        self.qualify(&mut declaration.uri)?;
        if declaration.name.is_none() && name != source_name(&declaration.uri.url) {
            declaration.name = name;
        }
        Ok(())
    }

    /// A path without a scheme is on the default file system.
    fn on_default_fs(&self, item: &str, kind: Kind, base: &Path) -> Result<Declaration> {
        let root = if Uri::has_scheme(item) || item.is_empty() { None } else { self.default_fs()? };
        match root {
            Some(root) => {
                let home = if item.starts_with('/') { String::new() } else { format!("/user/{}/", user_name()) };
                Declaration::parse(&format!("{}{home}{item}", root.trim_end_matches('/')), kind, base)
            }
            _ => Declaration::parse(item, kind, base),
        }
    }

    pub fn declarations(&self, base: &Path) -> Result<Vec<Declaration>> {
        let mut declarations = Vec::new();
        if let Some(jar) = self.last("mapreduce.job.jar")? {
            let pattern = self.last("mapreduce.job.jar.unpack.pattern")?.or(Some(JOB_JAR_PATTERN.to_owned()));
            let jar = self.on_default_fs(&jar, Kind::Pattern, base)?;
            let (name, visibility) = (Some("job.jar".to_owned()), Some(Visibility::Application));
            declarations.push(Declaration { name, visibility, pattern, classpath: true, ..jar });
        }
        declarations.extend(self.cache_list("files", Kind::File, base)?);
        declarations.extend(self.cache_list("archives", Kind::Archive, base)?);
        // These three hold the command line's flags, so a path is local.
        for (name, kind) in [("tmpfiles", Kind::File), ("tmparchives", Kind::Archive), ("tmpjars", Kind::File)] {
            for item in self.list(name)? {
                let declared = Declaration::parse(&item, kind, base).during(|| format!("In `{name}`"))?;
                // A submitted job lists them again under the cache properties, where they were staged to.
                let name_taken = |other: &Declaration| other.entry_name().ok() == declared.entry_name().ok();
                let staged = self.values.contains_key("mapreduce.job.dir") && declarations.iter().any(name_taken);
                if !staged {
                    declarations.push(Declaration { classpath: name == "tmpjars", ..declared });
                }
            }
        }
        Ok(declarations)
    }

    fn cache_list(&self, plural: &str, kind: Kind, base: &Path) -> Result<Vec<Declaration>> {
        let name = format!("mapreduce.job.cache.{plural}");
        let items = self.list(&name)?;
        let timestamps = self.column::<i64>(&format!("{name}.timestamps"), items.len())?;
        let sizes = self.column::<u64>(&format!("{name}.filesizes"), items.len())?;
        let public = self.column::<bool>(&format!("{name}.visibilities"), items.len())?;
        let mut declarations = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let mut declared = self.on_default_fs(item, kind, base).during(|| format!("In `{name}`"))?;
            (declared.pin.mtime_ms, declared.pin.size, declared.from_hadoop) = (timestamps[index], sizes[index], true);
            // Hadoop's `true` is only a ceiling, which is what leaving the visibility open means.
            declared.visibility = (public[index] == Some(false)).then_some(Visibility::Private);
            declarations.push(declared);
        }
        for item in self.list(&format!("mapreduce.job.classpath.{plural}"))? {
            let wanted = self.on_default_fs(&item, kind, base)?;
            // Hadoop writes class-path items without their scheme and host.
            let same = |declared: &&mut Declaration| declared.uri.url.path() == wanted.uri.url.path();
            match declarations.iter_mut().find(same) {
                Some(declared) => declared.classpath = true,
                None => declarations.push(Declaration { classpath: true, ..wanted }),
            }
        }
        Ok(declarations)
    }

    pub fn limits(&self) -> Result<Limits> {
        let limit = |suffix: &str, unit: u64| -> Result<Option<u64>> {
            let name = format!("mapreduce.job.cache.limit.{suffix}");
            let value = self.last(&name)?.map(|value| parse_value::<i64>(&name, &value)).transpose()?;
            Ok(value.filter(|value| *value > 0).map(|value| value.unsigned_abs().saturating_mul(unit)))
        };
        Ok(Limits {
            count: limit("max-resources", 1)?,
            total_bytes: limit("max-resources-mb", 1 << 20)?,
            single_bytes: limit("max-single-resource-mb", 1 << 20)?,
        })
    }

    pub fn user_classpath_first(&self) -> Result<bool> {
        let name = "mapreduce.job.user.classpath.first";
        self.last(name)?.map_or(Ok(false), |value| parse_value(name, &value))
    }
}

/// What is between the braces of the `${` at `start`, unless it holds another reference or a space.
fn reference_at(value: &str, start: usize) -> Option<&str> {
    let rest = &value[start + 2..];
    let (name, after) = rest.split_at(rest.find(['}', '$', ' '])?);
    after.starts_with('}').then_some(name)
}

/// Splits `NAME`, `NAME-default` or `NAME:-default` after the name.
fn split_variable(reference: &str) -> (&str, &str) {
    let name = reference.split_once('-').map_or(reference, |(name, _)| name.strip_suffix(':').unwrap_or(name));
    reference.split_at(name.len())
}

/// As in a shell, `-` gives the default for a variable that is unset, and `:-` also for one that is empty.
fn variable_value(reference: &str) -> Option<String> {
    let (name, rest) = split_variable(reference);
    let value = std::env::var(format!("{FORWARDED_PREFIX}{name}")).or_else(|_| std::env::var(name)).ok();
    let default = rest.split_once('-').map(|(_, default)| default.to_owned());
    value.filter(|value| !value.is_empty() || !rest.starts_with(':')).or(default)
}

/// The directory of site files that the variables name.
fn chosen_directory() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = || Some(variable("HADOOP_HOME")?.join("etc/hadoop")).filter(|it| crate::user_files::may_exist(it));
    variable("HADOOP_CONF_DIR").or_else(in_home)
}

/// The site files that apply to this process.
fn site_files() -> Vec<PathBuf> {
    let files_in = |directory: &Path| ["core-site.xml", "hdfs-site.xml"].map(|name| directory.join(name)).into_iter();
    match chosen_directory() {
        Some(chosen) => files_in(&chosen).filter(|file| crate::user_files::may_exist(file)).collect(),
        // Nobody asked for these, so a user who may not read them can still use S3.
        None => files_in(Path::new(USUAL_DIRECTORY)).filter(|file| std::fs::File::open(file).is_ok()).collect(),
    }
}

fn user_name() -> String {
    std::env::var("HADOOP_USER_NAME").unwrap_or_else(|_| crate::users::name_of(rustix::process::geteuid().as_raw()))
}

fn parse_value<T: FromStr>(name: &str, value: &str) -> Result<T> {
    value.to_ascii_lowercase().parse().map_err(|_| Fault::other(format!("`{name}` has the invalid value `{value}`")))
}
