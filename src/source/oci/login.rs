//! The credentials that `docker login`, `oras login` and `podman login` leave behind.

use std::path::PathBuf;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential, get_credential_from_reader};
use serde_json::{Value, json};

use super::reference::DOCKER_HUB;
use crate::error::{Cause, Result, printable};
use crate::source::{Policy, programs};
use crate::text;

/// Not `Debug`: it holds a secret.
pub struct Login {
    pub credential: DockerCredential,
    /// Where it came from, for a refusal to name.
    pub description: String,
}

/// The login for `registry` in the first file that has one. This may wait for a credential helper.
pub fn find(registry: &str, policy: &Policy) -> Result<Option<Login>> {
    let key = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    for path in files().filter(|path| path.exists()) {
        let file = printable(&path.to_string_lossy());
        let mut config = text::read_file(&path)?;
        if let Err(reason) = programs::check_allowed(policy, &format!("the credential helper in `{file}`")) {
            let parsed: Value = serde_json::from_str(&config).unwrap_or_default();
            // The library runs whatever helper it finds, so it is shown only the logins.
            config = json!({"auths": parsed["auths"]}).to_string();
            let has_helper = is_name(&parsed["credsStore"]) || is_name(&parsed["credHelpers"][key]);
            if has_helper && get_credential_from_reader(config.as_bytes(), key).is_err() {
                return Err(reason.hint("Name a file that holds the login itself in `REGISTRY_AUTH_FILE`"));
            }
        }
        let problem = match get_credential_from_reader(config.as_bytes(), key) {
            Ok(credential) => {
                return Ok(Some(Login {
                    credential,
                    description: format!("the login for `{registry}` from `{file}`"),
                }));
            }
            Err(Failure::NoCredentialConfigured) => continue,
            Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => continue,
            // What a helper prints may be a secret.
            Err(Failure::HelperFailure { helper, .. }) => format!("`{}` failed", printable(&helper)),
            Err(Failure::HelperCommunicationError) => "its credential helper cannot be run from the `PATH`".into(),
            Err(Failure::MalformedHelperResponse) => "its credential helper's answer is malformed".into(),
            Err(_) => "it is malformed".into(),
        };
        return Err(Cause::Refused.fault(format!("cannot take the login for `{registry}` from `{file}`: {problem}")));
    }
    Ok(None)
}

pub fn names_a_program() -> bool {
    files().filter_map(|path| serde_json::from_str(&text::read_file(&path).ok()?).ok()).any(|config: Value| {
        is_name(&config["credsStore"]) || config["credHelpers"].as_object().is_some_and(|all| all.values().any(is_name))
    })
}

fn is_name(helper: &Value) -> bool {
    helper.as_str().is_some_and(|name| !name.is_empty())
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
