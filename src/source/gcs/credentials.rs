//! Which of a user's ways to sign in to Google is taken.
//!
//! `object_store` signs a service account's token. Its own search is not used: it does not know `gcloud`'s login, and
//! goes on to the metadata service's usual address whatever the node allows and wherever the user has moved it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::account::Account;
use super::property;
use super::subject::Reader;
use crate::error::{Cause, Result, printable};
use crate::source::objects::{Context, Issuer, Login, Secret, variable};
use crate::user_files;

const KEY_FILE: &str = "fs.gs.auth.service.account.json.keyfile";
const DEFAULT_FILE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
pub const SIGN_IN: &str = "Run `gcloud auth login`, or name a key file in `GOOGLE_APPLICATION_CREDENTIALS`";

pub fn choose(properties: &BTreeMap<String, String>, context: &Context) -> Result<Login> {
    match property(properties, "fs.gs.auth.type").map(|kind| kind.to_ascii_uppercase()).as_deref() {
        // The first is Hadoop's default, so it does not show that anyone chose the machine's role.
        None | Some("COMPUTE_ENGINE" | "APPLICATION_DEFAULT" | "SERVICE_ACCOUNT_JSON_KEYFILE") => {}
        Some("UNAUTHENTICATED") => return Ok(unsigned("`fs.gs.auth.type` is `UNAUTHENTICATED`")),
        Some(kind) => return Ok(unsigned(&format!("`fs.gs.auth.type={}` is not supported", printable(kind)))),
    }
    if let Some(path) = property(properties, KEY_FILE) {
        return from_file(path.as_ref(), &format!("`{KEY_FILE}`"), context);
    }
    for name in ["CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_OAUTH_ACCESS_TOKEN"] {
        if let Some(token) = variable(name) {
            return Ok(Login::fixed(Secret::Bearer(token), &format!("in `{name}`")));
        }
    }
    if let Some(path) = variable(DEFAULT_FILE) {
        return from_file(path.as_ref(), &format!("`{DEFAULT_FILE}`"), context);
    }
    match gcloud_file() {
        Some((path, place)) => from_file(&path, &place, context),
        None => from_machine(context),
    }
}

fn unsigned(reason: &str) -> Login {
    Login::unsigned(Cause::Refused.fault(reason).hint(SIGN_IN))
}

/// What `gcloud` keeps for other programs: the application default, or else a copy of its active account's login.
fn gcloud_file() -> Option<(PathBuf, String)> {
    let usual = || Some(Path::new(&variable("HOME")?).join(".config/gcloud"));
    let home = variable("CLOUDSDK_CONFIG").map(PathBuf::from).or_else(usual)?;
    let default = home.join("application_default_credentials.json");
    if user_files::is_file(&default) {
        return Some((default, "gcloud's application default login".to_owned()));
    }
    let read = |name: &str| user_files::read(&home.join(name)).ok();
    let account = variable("CLOUDSDK_CORE_ACCOUNT").or_else(|| {
        let name = variable("CLOUDSDK_ACTIVE_CONFIG_NAME").or_else(|| read("active_config"));
        let config = read(&format!("configurations/config_{}", name.as_deref().map_or("default", str::trim)))?;
        let mut settings = config.lines().filter_map(|line| line.split_once('='));
        Some(settings.find(|(key, _)| key.trim() == "account")?.1.trim().to_owned())
    })?;
    let login = home.join(format!("legacy_credentials/{account}/adc.json"));
    user_files::is_file(&login).then(|| (login, format!("gcloud's login as `{}`", printable(&account))))
}

fn from_file(path: &Path, place: &str, context: &Context) -> Result<Login> {
    let invalid = |why: &str| Cause::Refused.fault(format!("the credentials in {place} {why}")).hint(SIGN_IN);
    let json = user_files::read(path).map_err(|fault| invalid(&format!("cannot be read: {fault}")))?;
    // The parser's message may quote the file.
    let account: Account = serde_json::from_str(&json).map_err(|_| invalid("are not valid JSON of Google's"))?;
    if let Some(kind) = account.unsupported() {
        return Ok(Login::unsigned(
            invalid(&format!("are {kind}, which is not supported"))
                .hint("Run `export CLOUDSDK_AUTH_ACCESS_TOKEN=$(gcloud auth application-default print-access-token)`"),
        ));
    }
    let origin = account.name().map(|name| format!("of `{}` ", printable(name))).unwrap_or_default() + "in " + place;
    let reader = Reader::new(context);
    let shared = Arc::new((account, reader));
    context.logins.issued(&origin, json, move || {
        let shared = shared.clone();
        async move { shared.0.token(&shared.1).await }
    })
}

fn from_machine(context: &Context) -> Result<Login> {
    let is_disabled = variable("NO_GCE_CHECK").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    // By its address, since looking up its name may take long on a machine that has none.
    let host = variable("GCE_METADATA_HOST").unwrap_or_else(|| "169.254.169.254".to_owned());
    let url = format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/token");
    let issuer = Issuer::of_metadata(context, is_disabled.then_some("NO_GCE_CHECK"));
    context.logins.of_machine("of this machine's service account", (), SIGN_IN, issuer, move |issuer| {
        issuer.get_token(url.clone(), ("metadata-flavor", "Google".to_owned()))
    })
}
