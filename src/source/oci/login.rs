//! The credentials that `docker login`, `oras login` and `podman login` leave behind.

use std::path::PathBuf;
use std::process::Command;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential, get_credential_from_reader};
use serde_json::{Value, json};

use super::reference::DOCKER_HUB;
use crate::error::{Cause, During, Fault, Result, printable};
use crate::source::Policy;
use crate::source::programs::{self, TIME_LIMIT};
use crate::user_files;

/// Not `Debug`: it holds a secret.
pub struct Login {
    pub credential: DockerCredential,
    /// Where it came from, for a refusal to name.
    pub description: String,
}

/// The login for `registry` in the first file that has one. This may wait for a credential helper.
pub async fn find(registry: &str, policy: &Policy) -> Result<Option<Login>> {
    let key = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    for path in files() {
        let description = format!("the login for `{registry}` from `{}`", printable(&path.to_string_lossy()));
        let read = move || {
            (user_files::is_root_unknown() || user_files::metadata(&path).is_ok())
                .then(|| user_files::read(&path))
                .transpose()
        };
        let Some(config) = tokio::task::spawn_blocking(read).await?? else { continue };
        let found = in_config(&config, key, policy).await.during(|| format!("cannot take {description}"))?;
        if let Some(credential) = found {
            return Ok(Some(Login { credential, description }));
        }
    }
    Ok(None)
}

/// The registry's own helper comes first, then a login in the file itself, then the helper for all registries.
async fn in_config(config: &str, key: &str, policy: &Policy) -> Result<Option<DockerCredential>> {
    let config: Value = serde_json::from_str(config).map_err(|_| malformed("it"))?;
    // The library would run a helper with no limits, so it is shown only the logins.
    let stored = get_credential_from_reader(json!({"auths": config["auths"]}).to_string().as_bytes(), key);
    let is_allowed = programs::check_allowed(policy, "its credential helper");
    let helper = match (name_in(&config["credHelpers"][key]), stored) {
        (own, Ok(credential)) if own.is_none() || is_allowed.is_err() => return Ok(Some(credential)),
        (None, Err(Failure::NoCredentialConfigured)) => name_in(&config["credsStore"]),
        (None, _) => return Err(malformed("it")),
        (own, _) => own,
    };
    let Some(helper) = helper else { return Ok(None) };
    is_allowed.map_err(|reason| reason.hint("Name a file that holds the login itself in `REGISTRY_AUTH_FILE`"))?;
    ask_helper(&format!("docker-credential-{helper}"), key).await
}

async fn ask_helper(program: &str, key: &str) -> Result<Option<DockerCredential>> {
    let (mut command, what) = (Command::new(program), format!("`{}`", printable(program)));
    command.arg("get");
    let silent = |_| Cause::Timeout.fault(format!("{what} gave no answer for {TIME_LIMIT:?}"));
    let (status, printed) =
        tokio::time::timeout(TIME_LIMIT, programs::ask(command, key, &what)).await.map_err(silent)??;
    if !status.success() {
        let has_none = String::from_utf8_lossy(&printed).contains("credentials not found");
        return if has_none { Ok(None) } else { Err(Cause::Refused.fault(format!("{what} ended with {status}"))) };
    }
    let answer: Value = serde_json::from_slice(&printed).unwrap_or_default();
    match (answer["Username"].as_str(), answer["Secret"].as_str()) {
        (Some("<token>"), Some(token)) => Ok(Some(DockerCredential::IdentityToken(token.to_owned()))),
        (Some(user), Some(secret)) => Ok(Some(DockerCredential::UsernamePassword(user.to_owned(), secret.to_owned()))),
        _ => Err(malformed(&format!("the answer of {what}"))),
    }
}

/// A parser's own message may quote a secret.
fn malformed(subject: &str) -> Fault {
    Cause::Refused.fault(format!("{subject} is malformed"))
}

pub fn names_a_program() -> bool {
    files().filter_map(|path| serde_json::from_str(&user_files::read(&path).ok()?).ok()).any(|config: Value| {
        let own = config["credHelpers"].as_object().into_iter().flat_map(|all| all.values());
        own.chain([&config["credsStore"]]).any(|helper| name_in(helper).is_some())
    })
}

fn name_in(helper: &Value) -> Option<&str> {
    helper.as_str().filter(|name| !name.is_empty())
}

fn files() -> impl Iterator<Item = PathBuf> {
    let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let under = |name: &str, path: &str| variable(name).map(|directory| directory.join(path));
    let files = [
        variable("REGISTRY_AUTH_FILE"),
        under("DOCKER_CONFIG", "config.json").or_else(|| under("HOME", ".docker/config.json")),
        under("XDG_RUNTIME_DIR", "containers/auth.json"),
        under("HOME", ".config/containers/auth.json"),
    ];
    files.into_iter().flatten()
}
