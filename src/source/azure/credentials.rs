//! Which of a user's ways to sign in to Azure is taken.
//!
//! `object_store` signs with keys and shared access signatures. Its own search is not used: it ends at the metadata
//! service whatever the node allows, and blocks a thread while `az` runs.

use std::path::{Path, PathBuf};
use std::process::Command;

use object_store::azure::{AzureAccessKey, AzureCredential, split_sas};
use url::form_urlencoded;

use super::account::{Account, CONNECTION_STRING};
use crate::error::{Cause, Result, printable};
use crate::source::objects::{Context, Issuer, Lease, Login, Secret, read_token, variable};
use crate::source::programs;
use crate::user_files;

const RESOURCE: &str = "https://storage.azure.com/";
const SCOPE: &str = "https://storage.azure.com/.default";
/// Azure's own libraries leave out some ways to sign in by this variable.
const SELECTION: &str = "AZURE_TOKEN_CREDENTIALS";
const SIGN_IN: &str = "Run `az login`, or set `AZURE_STORAGE_KEY` or `AZURE_STORAGE_SAS_TOKEN`";

/// How an application proves who it is.
#[derive(Clone, serde::Serialize)]
enum Proof {
    Secret(String),
    /// The path of a token that its platform replaces now and then.
    Federated(String),
}

pub fn choose(account: &Account, context: &Context) -> Result<Login> {
    let kind = account.property("account.auth.type").unwrap_or_else(|| "SharedKey".to_owned());
    let class = account.property("account.oauth.provider.type").unwrap_or_default();
    match (&*kind, class.rsplit('.').next().unwrap_or_default()) {
        ("OAuth", "ClientCredsTokenProvider") => return from_properties(account, context),
        ("OAuth", "MsiTokenProvider") => return from_machine(account.property("account.oauth2.client.id"), context),
        ("SharedKey" | "SAS", _) | ("OAuth", "WorkloadIdentityTokenProvider") => {}
        ("OAuth", class) => return Ok(unsupported(&format!("the token provider `{}`", printable(class)))),
        (kind, _) => return Ok(unsupported(&format!("`fs.azure.account.auth.type={}`", printable(kind)))),
    }
    if let Some(login) = from_secrets(account, kind == "SAS")? {
        return Ok(login);
    }
    if let (Some(tenant), Some(client)) = (variable("AZURE_TENANT_ID"), variable("AZURE_CLIENT_ID")) {
        let authority = variable("AZURE_AUTHORITY_HOST").unwrap_or_else(|| "login.microsoftonline.com".to_owned());
        let scheme = if authority.contains("://") { "" } else { "https://" };
        let url = format!("{scheme}{}/{tenant}/oauth2/v2.0/token", authority.trim_end_matches('/'));
        if let Some(secret) = variable("AZURE_CLIENT_SECRET") {
            return of_application(url, client, Proof::Secret(secret), "AZURE_CLIENT_SECRET", context);
        } else if let Some(path) = variable("AZURE_FEDERATED_TOKEN_FILE") {
            return of_application(url, client, Proof::Federated(path), "AZURE_FEDERATED_TOKEN_FILE", context);
        } else if variable("AZURE_CLIENT_CERTIFICATE_PATH").is_some() {
            return Ok(unsupported("`AZURE_CLIENT_CERTIFICATE_PATH`"));
        }
    }
    match cli_profile() {
        Some(profile) => match programs::check_allowed(&context.settings.policy, "`az`") {
            Ok(()) => context.logins.issued("of `az login`", profile, ask_cli),
            Err(reason) => Ok(Login::unsigned(reason.hint("Set `AZURE_STORAGE_KEY` or `AZURE_STORAGE_SAS_TOKEN`"))),
        },
        None => from_machine(variable("AZURE_CLIENT_ID"), context),
    }
}

pub fn names_a_program() -> bool {
    cli_profile().is_some()
}

fn unsupported(what: &str) -> Login {
    Login::unsigned(Cause::Refused.fault(format!("{what} is not supported")).hint(SIGN_IN))
}

fn is_selected(names: [&str; 2]) -> bool {
    variable(SELECTION).is_none_or(|chosen| names.iter().any(|name| chosen.eq_ignore_ascii_case(name)))
}

/// The account's key, or a shared access signature.
fn from_secrets(account: &Account, prefers_signature: bool) -> Result<Option<Login>> {
    let key: fn(&str) -> Option<AzureCredential> =
        |key| AzureAccessKey::try_new(key).ok().map(AzureCredential::AccessKey);
    let signature: fn(&str) -> Option<AzureCredential> = |token| split_sas(token).ok().map(AzureCredential::SASToken);
    let of_variable = |name, parse| (account.variable(name), name, parse);
    let places = [
        (account.property("account.key").filter(|_| !prefers_signature), "fs.azure.account.key", key),
        (account.property("sas.fixed.token"), "fs.azure.sas.fixed.token", signature),
        (account.connection_field("accountkey"), CONNECTION_STRING, key),
        (account.connection_field("sharedaccesssignature"), CONNECTION_STRING, signature),
        of_variable("AZURE_STORAGE_KEY", key),
        of_variable("AZURE_STORAGE_ACCOUNT_KEY", key),
        of_variable("AZURE_STORAGE_SAS_TOKEN", signature),
    ];
    let Some((Some(value), name, parse)) = places.into_iter().find(|(value, ..)| value.is_some()) else {
        return Ok(None);
    };
    let secret =
        parse(&value).ok_or_else(|| Cause::Refused.fault(format!("the credentials in `{name}` are not valid")))?;
    Ok(Some(Login::fixed(Secret::Azure(secret), &format!("for the account `{}` in `{name}`", account.name))))
}

fn from_properties(account: &Account, context: &Context) -> Result<Login> {
    let setting = |name: &str| {
        let missing = || Cause::Refused.fault(format!("`fs.azure.account.oauth2.client.{name}` is not set"));
        account.property(&format!("account.oauth2.client.{name}")).ok_or_else(missing)
    };
    let proof = Proof::Secret(setting("secret")?);
    of_application(setting("endpoint")?, setting("id")?, proof, "fs.azure.account.oauth2.client.secret", context)
}

fn of_application(url: String, client: String, proof: Proof, place: &str, context: &Context) -> Result<Login> {
    let origin = format!("of the application `{}`, with `{place}`", printable(&client));
    let (issuer, recipe) = (Issuer::new(context, None), (url.clone(), proof.clone()));
    context.logins.issued(&origin, recipe, move || {
        // Hadoop's settings usually name the endpoint's first version, which takes a resource in place of a scope.
        let (name, audience) = if url.contains("/v2.0/") { ("scope", SCOPE) } else { ("resource", RESOURCE) };
        let mut form = vec![
            ("grant_type", "client_credentials".to_owned()),
            ("client_id", client.clone()),
            (name, audience.into()),
        ];
        let (issuer, url, proof) = (issuer.clone(), url.clone(), proof.clone());
        async move {
            match proof {
                Proof::Secret(secret) => form.push(("client_secret", secret)),
                Proof::Federated(path) => {
                    let token = tokio::task::spawn_blocking(move || user_files::read(path.as_ref())).await?;
                    form.push(("client_assertion", token?.trim().to_owned()));
                    form.push((
                        "client_assertion_type",
                        "urn:ietf:params:oauth:client-assertion-type:jwt-bearer".into(),
                    ));
                }
            }
            issuer.post_for_token(url, form).await
        }
    })
}

/// The list of accounts that `az` keeps, if it is signed in to any.
fn cli_profile() -> Option<String> {
    let usual = || Some(Path::new(&variable("HOME")?).join(".azure"));
    let home = variable("AZURE_CONFIG_DIR").map(PathBuf::from).or_else(usual)?;
    let profile = user_files::read(&home.join("azureProfile.json")).ok()?;
    (profile.contains("\"user\"") && is_selected(["dev", "AzureCliCredential"])).then_some(profile)
}

async fn ask_cli() -> Result<Lease> {
    let mut command = Command::new("az");
    command.args(["account", "get-access-token", "--output", "json", "--scope", SCOPE]);
    read_token(&programs::output(command, "`az account get-access-token`").await.map_err(|fault| fault.hint(SIGN_IN))?)
}

/// `client` chooses among several identities that the machine has.
fn from_machine(client: Option<String>, context: &Context) -> Result<Login> {
    let (address, version, header) = match (variable("IDENTITY_ENDPOINT"), variable("IDENTITY_HEADER")) {
        (Some(address), Some(secret)) => (address, "2019-08-01", ("x-identity-header", secret)),
        _ => {
            let host = variable("AZURE_POD_IDENTITY_AUTHORITY_HOST").unwrap_or_else(|| "http://169.254.169.254".into());
            let address = format!("{}/metadata/identity/oauth2/token", host.trim_end_matches('/'));
            (address, "2018-02-01", ("metadata", "true".to_owned()))
        }
    };
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs([("api-version", version), ("resource", RESOURCE)]);
    let url = format!("{address}?{}", query.extend_pairs(client.iter().map(|id| ("client_id", id))).finish());
    let is_disabled = !is_selected(["prod", "ManagedIdentityCredential"]);
    let issuer = Issuer::of_metadata(context, is_disabled.then_some(SELECTION));
    context.logins.of_machine("of this machine's managed identity", client, SIGN_IN, issuer, move |issuer| {
        issuer.get_token(url.clone(), header.clone())
    })
}
