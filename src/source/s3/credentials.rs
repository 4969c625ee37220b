//! Which of a user's ways to sign in to AWS is taken. The order is that of the AWS SDKs, after Hadoop's properties.

use std::sync::Arc;

use aws_credential_types::Credentials;

use super::chain::{Chain, Recipe, Role, secret_of};
use super::profile::Profile;
use super::s3a::S3a;
use crate::error::{Cause, Fault, Result, printable};
use crate::source::objects::{Context, Login, variable};
use crate::source::{Policy, programs};

const ASSUMED_ROLE: &str = "AssumedRoleCredentialProvider";
const SIGN_IN: &str = "Sign in as for the AWS CLI, or set `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`";

/// What the settings lead to. Each origin follows "the credentials".
enum Found {
    /// With the reason.
    Nothing(Fault),
    Keys(Credentials, String),
    Issued(Recipe, String),
}

#[derive(Clone, Copy)]
enum Place {
    Anonymous,
    Properties,
    Variables,
    Profile,
    /// The rest of the SDKs' chain, which always comes last.
    Surroundings,
}

pub fn choose(s3a: &S3a, profile: &Profile, chain: &Chain, context: &Context) -> Result<Login> {
    let policy = &context.settings.policy;
    let found = match classes(s3a, "aws.credentials.provider") {
        listed if listed.iter().any(|class| class == ASSUMED_ROLE) => assume_role(s3a, profile, policy)?,
        listed => find(&listed, s3a, profile, policy)?,
    };
    let (recipe, origin) = match found {
        Found::Nothing(reason) => return Ok(Login::unsigned(reason)),
        Found::Keys(keys, origin) => return Ok(Login::fixed(secret_of(&keys, &origin)?, &origin)),
        Found::Issued(recipe, origin) => (recipe, origin),
    };
    let (key, is_machines) = ((recipe.clone(), chain.settings()), matches!(recipe, Recipe::Machine));
    let (own, recipe) = (chain.clone(), Arc::new(recipe));
    let issue = move || own.clone().issue(recipe.clone());
    match is_machines {
        true => context.logins.of_machine(&origin, key, SIGN_IN, chain.machine.clone(), move |_| issue()),
        false => context.logins.issued(&origin, key, issue),
    }
}

/// The classes in a list of Hadoop's providers, without their packages.
fn classes(s3a: &S3a, key: &str) -> Vec<String> {
    let list = s3a.get(key).unwrap_or_default();
    list.split(',')
        .filter_map(|class| class.trim().rsplit('.').next())
        .filter(|it| !it.is_empty())
        .map(printable)
        .collect()
}

fn place_of(class: &str) -> Option<Place> {
    Some(match class {
        "AnonymousAWSCredentialsProvider" | "AnonymousCredentialsProvider" => Place::Anonymous,
        "SimpleAWSCredentialsProvider" | "TemporaryAWSCredentialsProvider" => Place::Properties,
        "EnvironmentVariableCredentialsProvider" => Place::Variables,
        "ProfileCredentialsProvider" | "ProfileAWSCredentialsProvider" => Place::Profile,
        _ if ["Default", "Instance", "Container", "WebIdentity"].iter().any(|it| class.contains(it)) => {
            Place::Surroundings
        }
        _ => return None,
    })
}

/// Hadoop's list only reorders: its default, which every `job.xml` repeats, leaves out the profile.
fn find(classes: &[String], s3a: &S3a, profile: &Profile, policy: &Policy) -> Result<Found> {
    let listed: Vec<Place> = classes.iter().filter_map(|class| place_of(class)).collect();
    for place in listed.iter().chain(&[Place::Properties, Place::Variables, Place::Profile]) {
        let found = match place {
            Place::Anonymous => Some(nothing("`fs.s3a.aws.credentials.provider` is anonymous".to_owned(), SIGN_IN)),
            Place::Properties => from_properties(s3a)?,
            Place::Variables => keys(
                ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].map(variable),
                "in the environment",
            )?,
            Place::Profile => from_profile(profile, policy)?,
            Place::Surroundings => None,
        };
        if let Some(found) = found {
            return Ok(found);
        }
    }
    Ok(match classes.first().filter(|_| listed.is_empty()) {
        // The machine's role is not what such a class would have given.
        Some(class) => nothing(format!("the credential provider `{class}` is not supported"), SIGN_IN),
        None => from_surroundings(),
    })
}

fn nothing(reason: String, hint: &str) -> Found {
    Found::Nothing(Cause::Refused.fault(reason).hint(hint))
}

fn from_properties(s3a: &S3a) -> Result<Option<Found>> {
    let current = ["access.key", "secret.key", "session.token"].map(|key| s3a.get(key));
    match keys(current, "in the `fs.s3a` properties")? {
        None => {
            let older = [s3a.older("awsAccessKeyId"), s3a.older("awsSecretAccessKey"), None];
            keys(older, "in the `fs.s3n` or `fs.s3` properties")
        }
        found => Ok(found),
    }
}

fn from_profile(profile: &Profile, policy: &Policy) -> Result<Option<Found>> {
    let place = format!("the AWS profile `{}`", printable(&profile.name));
    let issued = |what: String| Some(Found::Issued(Recipe::Profile, format!("{what} in {place}")));
    let role = profile.get("role_arn");
    if role.is_none() {
        let values = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"].map(|key| profile.get(key));
        if let Some(keys) = keys(values, &format!("in {place}"))? {
            return Ok(Some(keys));
        }
    }
    let hint = "Run `eval \"$(aws configure export-credentials --format env)\"` first";
    let unsupported = [(role.is_some(), "mfa_serial"), (true, "login_session")];
    if let Some((_, key)) = unsupported.iter().find(|(applies, key)| *applies && profile.inherited(key).is_some()) {
        return Ok(Some(nothing(format!("{place} uses `{key}`, which is not supported"), hint)));
    }
    if profile.program().is_some()
        && let Err(reason) = programs::check_allowed(policy, &format!("`credential_process` in {place}"))
    {
        return Ok(Some(Found::Nothing(reason.hint(hint))));
    }
    Ok(match (role, profile.get("sso_role_name")) {
        (Some(role), _) => issued(format!("of the role `{}`", printable(&role))),
        (None, Some(role)) => issued(format!("of the single sign-on role `{}`", printable(&role))),
        (None, None) => ["credential_process", "credential_source"]
            .into_iter()
            .find(|key| profile.get(key).is_some())
            .and_then(|key| issued(format!("from `{key}`"))),
    })
}

fn from_surroundings() -> Found {
    let container = ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];
    if let (Some(_), Some(role)) = (variable("AWS_WEB_IDENTITY_TOKEN_FILE"), variable("AWS_ROLE_ARN")) {
        let origin = format!("of the role `{}` for `AWS_WEB_IDENTITY_TOKEN_FILE`", printable(&role));
        Found::Issued(Recipe::WebIdentity, origin)
    } else if let Some(name) = container.into_iter().find(|name| variable(name).is_some()) {
        Found::Issued(Recipe::Container, format!("of the container's role, from `{name}`"))
    } else {
        Found::Issued(Recipe::Machine, "of this machine's role".to_owned())
    }
}

/// Follows `fs.s3a.assumed.role.*`.
fn assume_role(s3a: &S3a, profile: &Profile, policy: &Policy) -> Result<Found> {
    let setting = |key: &str| s3a.get(&format!("assumed.role.{key}"));
    let arn =
        setting("arn").ok_or_else(|| Fault::other(format!("`{ASSUMED_ROLE}` needs `fs.s3a.assumed.role.arn`")))?;
    let (base, origin) = match find(&classes(s3a, "assumed.role.credentials.provider"), s3a, profile, policy)? {
        Found::Nothing(reason) => return Ok(Found::Nothing(reason)),
        Found::Keys(keys, origin) => {
            let (id, secret) = (keys.access_key_id().to_owned(), keys.secret_access_key().to_owned());
            (Recipe::Keys(id, secret, keys.session_token().map(str::to_owned)), origin)
        }
        Found::Issued(recipe, origin) => (recipe, origin),
    };
    let origin = format!("of the role `{}` in `fs.s3a.assumed.role.arn`, assumed with those {origin}", printable(&arn));
    let role = Role {
        arn,
        base,
        session_name: setting("session.name"),
        external_id: setting("external.id"),
        policy: setting("policy"),
        endpoint: setting("sts.endpoint"),
        region: setting("sts.endpoint.region"),
    };
    Ok(Found::Issued(Recipe::Role(Box::new(role)), origin))
}

fn keys(values: [Option<String>; 3], origin: &str) -> Result<Option<Found>> {
    let invalid = |why: &str| Err(Cause::Refused.fault(format!("the credentials {origin} {why}")));
    match values {
        [Some(id), Some(secret), token] => {
            // As in `aws configure list`, the end of the key's id tells one key from another.
            let end = id.get(id.len().saturating_sub(4)..).filter(|_| id.len() >= 8);
            let origin =
                format!("{origin}{}", end.map(|end| format!(" (key `...{}`)", printable(end))).unwrap_or_default());
            Ok(Some(Found::Keys(Credentials::new(id, secret, token, None, "sidefs"), origin)))
        }
        [Some(_), None, _] => invalid("have an access key but no secret key"),
        [None, Some(_), _] => invalid("have a secret key but no access key"),
        [None, None, _] => Ok(None),
    }
}
