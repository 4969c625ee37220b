//! From resource options to a job, and the two commands that need only that.

use std::collections::BTreeMap;
use std::io::IsTerminal;

use super::arguments::{Owner, Resources};
use super::{progress, stage, terminal};
use crate::config::Config;
use crate::container::Job;
use crate::control::{self, Client, Request, ResourceView, Status};
use crate::error::{During, Fault, Result};
use crate::resource::hadoop::Properties;
use crate::resource::{DIRECTORY_DIGEST_PREFIX, Declaration, Filter, Kind, Visibility, manifest, split_list};
use crate::source::{Policy, Settings};
use crate::worker::{credential_environment, login_variables, site_variables};
use crate::{text, users};

impl Resources {
    pub fn job(&self, owner: &Owner) -> Result<(Job, control::Owner)> {
        // Only a relative path needs it, and it may have been deleted.
        let base = std::env::current_dir().unwrap_or_default();
        let mut properties = Properties::default();
        self.conf.iter().try_for_each(|path| properties.add_file(path))?;
        self.definitions.iter().try_for_each(|definition| properties.add_definition(definition))?;
        properties.warnings.iter().for_each(|warning| terminal::warning(warning));

        let mut declarations = properties.declarations(&base)?;
        declarations.extend(self.declared.iter().cloned());
        for path in &self.manifest {
            declarations.extend(manifest::read(path, &base)?);
        }
        let lists = [
            ("files", &self.files, Kind::File),
            ("archives", &self.archives, Kind::Archive),
            ("libjars", &self.libjars, Kind::File),
        ];
        for (option, lists, kind) in lists {
            for item in lists.iter().flat_map(|list| split_list(list, &base, |text| terminal::warning(&text))) {
                let declaration = Declaration::parse(&item, kind, &base).during(|| format!("In `--{option}`"))?;
                declarations.push(Declaration { classpath: option == "libjars", ..declaration });
            }
        }
        let filter = Filter { include: self.include[..].into(), exclude: self.exclude[..].into() };
        filter.check().during(|| "In `--include` or `--exclude`")?;
        for declaration in &mut declarations {
            declaration.state_fetch(self.fetch);
            add_filter(declaration, &filter)?;
            // A job that says `private` is never made public from outside.
            let stated = declaration.visibility.filter(|_| self.visibility == Some(Visibility::Public));
            declaration.visibility = stated.or(self.visibility).or(declaration.visibility);
            properties.qualify_source(declaration)?;
            declaration.check()?;
        }
        let job = Job {
            declarations,
            limits: properties.limits()?,
            user_classpath_first: properties.user_classpath_first()?,
        };
        let (user, app, mut environment) = (owner.user.clone(), owner.app.clone(), credential_environment());
        // Site files may be on a share that hangs, which must not hold up a job that has no use for them.
        if job.declarations.iter().any(|it| !matches!(it.uri.url.scheme(), "file" | "http" | "https" | "hf")) {
            environment.extend(site_variables());
        }
        environment.extend(login_variables(job.declarations.iter().map(|it| it.uri.url.scheme())));
        let (properties, is_unattended) = (properties.source_settings(), is_unattended());
        Ok((job, control::Owner { user, label: None, app, environment, properties, is_unattended }))
    }

    fn required_job(&self, owner: &Owner) -> Result<(Job, control::Owner)> {
        Some(self.job(owner)?).filter(|(job, _)| !job.declarations.is_empty()).ok_or_else(|| {
            Fault::other("No resources are given").hint("Name some with `--files`, `--archives` or `--manifest`")
        })
    }
}

/// A manifest's own globs stay, since its pin is of the files that they select.
fn add_filter(declaration: &mut Declaration, filter: &Filter) -> Result<()> {
    if filter.is_empty() || !declaration.filter.is_empty() {
        return Ok(());
    }
    if declaration.pin.sha256.as_ref().is_some_and(|digest| digest.starts_with(DIRECTORY_DIGEST_PREFIX)) {
        let message = format!("The `sha256` of `{}` covers all of its files, so none can be left out", declaration.uri);
        return Err(Fault::other(message).hint("Give `--include` and `--exclude` to `sidefs manifest` instead"));
    }
    declaration.filter = filter.clone();
    Ok(())
}

/// Whether Slurm or YARN runs this command, and not a person in an interactive job.
fn is_unattended() -> bool {
    let under_yarn = std::env::var("CONTAINER_ID").is_ok_and(|id| id.starts_with("container_"));
    (under_yarn || std::env::var_os("SLURM_JOB_ID").is_some()) && !std::io::stderr().is_terminal()
}

/// What this process writes to a store with: its user's own credentials, or the machine's role if the node allows that.
pub fn own_settings(client: &Client, properties: &BTreeMap<String, String>) -> Result<Settings> {
    let (status, defaults) = (client.ask::<Status>(&Request::Status)?, Config::default());
    Ok(Settings {
        properties: properties.clone(),
        policy: Policy { instance_credentials: status.instance_credentials, ..Policy::default() },
        user: users::name_of(rustix::process::geteuid().as_raw()),
        anonymous: false,
        timeout: status.timeout.unwrap_or(defaults.timeout),
        retry_for: status.retry_for.unwrap_or(defaults.retry_for),
    })
}

pub fn manifest(client: &Client, resources: &Resources, checksum: bool, staging: Option<&str>) -> Result<()> {
    let (mut job, owner) = resources.required_job(&Owner::default())?;
    if let Some(staging) = staging {
        job = stage::stage(client, job, &owner, staging, checksum)?;
    }
    let pinned: Vec<Declaration> = progress::ask(client, &Request::Pin { job, owner, checksum })?.value;
    let local: Vec<_> =
        pinned.iter().filter(|declaration| staging.is_none() && declaration.uri.url.scheme() == "file").collect();
    if let Some(first) = local.first() {
        let others = if local.len() > 1 { format!(" (and {} more)", local.len() - 1) } else { String::new() };
        terminal::warning(&format!(
            "`{}`{others} is local: other nodes need the same file there, unless `--stage` copies it",
            first.uri
        ));
    }
    terminal::print(manifest::to_json(pinned)?)
}

pub fn prefetch(client: &Client, resources: &Resources, owner: &Owner) -> Result<()> {
    let (job, owner) = resources.required_job(owner)?;
    if owner.app.is_none() && job.declarations.iter().any(|it| it.visibility == Some(Visibility::Application)) {
        return Err(
            Fault::other("Resources of an application can only be prefetched for one").hint("Name it with `--app`")
        );
    }
    let fetched: Vec<ResourceView> = progress::ask(client, &Request::Prefetch { job, owner })?.value;
    let bytes = fetched.iter().map(|resource| resource.size).sum();
    terminal::note(&format!("Cached {} ({})", text::count(fetched.len(), "resource"), text::size(bytes)));
    Ok(())
}
