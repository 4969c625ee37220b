//! Has `aws-config` issue credentials.
//!
//! Its providers are used one at a time, since its default chain and its search for a region ask the metadata service
//! whatever the node allows.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::identity::IdentityCache;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use bytes::Bytes;
use object_store::aws::AwsCredential;
use serde::Serialize;

use super::process;
use super::profile::{Profile, Program};
use crate::error::{Cause, Fault, Result, printable};
use crate::source::objects::{Context, Issuer, Lease, Secret, parse_endpoint, variable};
use crate::source::programs;
use crate::user_files;

const DISABLED: &str = "AWS_EC2_METADATA_DISABLED";
/// The library goes on to quote what it could not parse, which may be a secret.
const BEFORE_QUOTES: [&str; 2] = [": invalid JSON", ": expected object key"];

/// How credentials are issued. Not `Debug`: it may hold some.
#[derive(Clone, Serialize)]
pub enum Recipe {
    /// An id, a secret and a token, to assume a role with.
    Keys(String, String, Option<String>),
    Profile,
    WebIdentity,
    Container,
    Machine,
    Role(Box<Role>),
}

#[derive(Clone, Serialize)]
pub struct Role {
    pub arn: String,
    pub base: Recipe,
    pub session_name: Option<String>,
    pub external_id: Option<String>,
    pub policy: Option<String>,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

#[derive(Clone)]
pub struct Chain {
    profile: String,
    config: String,
    program: Option<Program>,
    token_file: Option<String>,
    has_single_sign_on: bool,
    region: String,
    hint: Option<String>,
    issuer: Issuer,
    container: Result<Issuer>,
    pub machine: Result<Issuer>,
}

impl Chain {
    pub fn new(context: &Context, profile: &Profile, region: &str, ca_bundle: Option<&Path>) -> Self {
        let name = printable(&profile.name);
        let is_disabled = variable(DISABLED).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let hints = [
            ("sso_role_name", format!("Run `aws sso login --profile {name}`")),
            ("credential_process", format!("Run `aws configure export-credentials --profile {name}` to see why")),
        ];
        Self {
            profile: profile.name.clone(),
            config: profile.as_config(),
            program: profile.program(),
            token_file: profile.inherited("web_identity_token_file"),
            has_single_sign_on: profile.inherited("sso_role_name").is_some(),
            region: region.to_owned(),
            hint: hints.into_iter().find_map(|(key, hint)| profile.inherited(key).and(Some(hint))),
            issuer: Issuer::new(context, ca_bundle),
            container: Issuer::of_metadata(context, None),
            machine: Issuer::of_metadata(context, is_disabled.then_some(DISABLED)),
        }
    }

    /// Those that a recipe is followed with.
    pub fn settings(&self) -> impl Serialize {
        (&self.profile, &self.config, &self.region, &self.program)
    }

    pub async fn issue(self, recipe: Arc<Recipe>) -> Result<Lease> {
        let issued = async { self.provider(&recipe).await?.provide_credentials().await.map_err(|it| fault_of(&it)) };
        let issued = issued.await.map_err(|fault| {
            let is_own = matches!(*recipe, Recipe::Profile) && fault.cause == Cause::Refused;
            Fault { hint: self.hint.clone().filter(|_| is_own).or(fault.hint), ..fault }
        })?;
        Ok(Lease { secret: secret_of(&issued, "that were issued")?, expires: issued.expiry() })
    }

    async fn provider(&self, recipe: &Recipe) -> Result<SharedCredentialsProvider> {
        let issuer = match recipe {
            Recipe::Machine => self.machine.as_ref(),
            Recipe::Container => self.container.as_ref(),
            _ => Ok(&self.issuer),
        };
        let issuer = match issuer {
            Ok(issuer) => issuer,
            Err(reason) => return Ok(SharedCredentialsProvider::new(Barred(reason.clone()))),
        };
        let (chain, own_recipe) = (self.clone(), recipe.clone());
        let mut profiles = match tokio::task::spawn_blocking(move || chain.find_files(&own_recipe)).await? {
            Ok(profiles) => profiles,
            Err(reason) => return Ok(SharedCredentialsProvider::new(Barred(reason))),
        };
        if let (Recipe::Profile, Some(program)) = (recipe, &self.program) {
            let keys = process::run(&program.command_line).await?;
            if !program.is_for_role {
                return Ok(SharedCredentialsProvider::new(keys));
            }
            secret_of(&keys, "that the program printed")?;
            profiles += &section_with(&program.profile, &keys);
        }
        let config = ProviderConfig::without_region()
            .with_region(Some(Region::new(self.region.clone())))
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_retry_config(RetryConfig::disabled())
            .with_http_client(client_of(issuer));
        Ok(match recipe {
            Recipe::Keys(id, secret, token) => {
                SharedCredentialsProvider::new(Credentials::new(id, secret, token.clone(), None, "sidefs"))
            }
            Recipe::Profile => SharedCredentialsProvider::new(
                ProfileFileCredentialsProvider::builder()
                    .configure(&config)
                    .profile_files(files_of(&profiles))
                    .profile_name(&self.profile)
                    // These replace the library's own providers for `credential_source`, which know no policy.
                    .with_custom_provider("Ec2InstanceMetadata", Box::pin(self.provider(&Recipe::Machine)).await?)
                    .with_custom_provider("EcsContainer", Box::pin(self.provider(&Recipe::Container)).await?)
                    .build(),
            ),
            Recipe::WebIdentity => SharedCredentialsProvider::new(
                WebIdentityTokenCredentialsProvider::builder().configure(&config).build(),
            ),
            Recipe::Container => {
                SharedCredentialsProvider::new(EcsCredentialsProvider::builder().configure(&config).build())
            }
            Recipe::Machine => {
                let client = aws_config::imds::Client::builder().configure(&config).max_attempts(1).build();
                let builder = ImdsCredentialsProvider::builder().configure(&config).imds_client(client);
                SharedCredentialsProvider::new(builder.build())
            }
            Recipe::Role(role) => SharedCredentialsProvider::new(Box::pin(self.assume(role)).await?),
        })
    }

    /// Leads the library to the files that the requester sees, and returns the profiles that it is to follow.
    fn find_files(&self, recipe: &Recipe) -> Result<String> {
        match recipe {
            Recipe::WebIdentity => user_files::renew("AWS_WEB_IDENTITY_TOKEN_FILE")?,
            Recipe::Container => user_files::renew("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")?,
            _ => {}
        }
        if !matches!(recipe, Recipe::Profile) {
            return Ok(String::new());
        }
        // The library reads and writes the cache of these logins under `HOME`, and follows its symlinks on the node.
        let bars_sign_on = user_files::is_confined() || programs::has_other_settings();
        if bars_sign_on && self.has_single_sign_on {
            let reason = "single sign-on is not used where the node has other mounts than you, so export its keys";
            return Err(Cause::Refused.fault(reason));
        }
        let lines = self.config.lines().filter(|line| !(bars_sign_on && line.starts_with("sso_")));
        let lead = |line: &str| {
            let Some(path) = line.strip_prefix("web_identity_token_file = ") else { return Ok(format!("{line}\n")) };
            match user_files::stand_in(path.as_ref())? {
                (_, Err(fault)) if self.token_file.as_deref() == Some(path) => Err(fault),
                (stand_in, _) => Ok(format!("web_identity_token_file = {stand_in}\n")),
            }
        };
        lines.map(lead).collect()
    }

    async fn assume(&self, role: &Role) -> Result<AssumeRoleProvider> {
        // Given a region and credentials, the loader asks the metadata service for neither.
        let mut loader = aws_config::defaults(BehaviorVersion::latest())
            .region(Region::new(role.region.as_ref().unwrap_or(&self.region).clone()))
            .credentials_provider(self.provider(&role.base).await?)
            .identity_cache(IdentityCache::no_cache())
            .profile_files(files_of(&self.config))
            .profile_name(&self.profile)
            .retry_config(RetryConfig::disabled())
            .http_client(client_of(&self.issuer));
        if let Some(address) = &role.endpoint {
            let invalid = |why| Fault::other(format!("`fs.s3a.assumed.role.sts.endpoint` {why}"));
            loader = loader.endpoint_url(parse_endpoint(address, "https").map_err(invalid)?);
        }
        let mut builder = AssumeRoleProvider::builder(&role.arn).configure(&loader.load().await);
        builder = role.session_name.iter().fold(builder, |builder, name| builder.session_name(name));
        builder = role.external_id.iter().fold(builder, |builder, id| builder.external_id(id));
        Ok(role.policy.iter().fold(builder, |builder, policy| builder.policy(policy)).build().await)
    }
}

fn files_of(config: &str) -> EnvConfigFiles {
    EnvConfigFiles::builder().with_contents(EnvConfigFileKind::Config, config).build()
}

/// The library merges this with the profile's other settings.
fn section_with(profile: &str, keys: &Credentials) -> String {
    let (id, secret) = (keys.access_key_id(), keys.secret_access_key());
    let token = keys.session_token().filter(|token| !token.is_empty());
    let token = token.map(|token| format!("aws_session_token = {token}\n")).unwrap_or_default();
    format!("[profile {profile}]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n{token}")
}

/// `origin` follows "the credentials".
pub fn secret_of(keys: &Credentials, origin: &str) -> Result<Secret> {
    let (id, secret) = (keys.access_key_id(), keys.secret_access_key());
    let token = keys.session_token().filter(|token| !token.is_empty());
    // The signer panics on what cannot be a header.
    if [id, secret].into_iter().chain(token).flat_map(str::chars).any(|it| !it.is_ascii() || it.is_control()) {
        let message = format!("the credentials {origin} have a control character or one that is not ASCII");
        return Err(Cause::Refused.fault(message));
    }
    Ok(Secret::Aws(AwsCredential {
        key_id: id.to_owned(),
        secret_key: secret.to_owned(),
        token: token.map(Into::into),
    }))
}

/// Recovers the fault that an issuer handed to the library. Any other error is about the user's files.
fn fault_of(error: &CredentialsError) -> Fault {
    let causes = || std::iter::successors(Some(error as &(dyn Error + 'static)), |error| (*error).source());
    causes().find_map(|cause| cause.downcast_ref::<Fault>().cloned()).unwrap_or_else(|| {
        let details: Vec<_> = causes().filter(|it| !it.is::<CredentialsError>()).map(ToString::to_string).collect();
        let detail = if details.is_empty() { error.to_string() } else { details.join(": ") };
        let end = BEFORE_QUOTES.iter().filter_map(|mark| detail.find(mark)).min().unwrap_or(detail.len());
        Cause::Refused.fault(printable(&detail[..end]))
    })
}

/// Stands in for a provider that must not be used.
#[derive(Debug)]
struct Barred(Fault);

impl ProvideCredentials for Barred {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::ready(Err(CredentialsError::provider_error(self.0.clone())))
    }
}

fn client_of(issuer: &Issuer) -> SharedHttpClient {
    let connector = SharedHttpConnector::new(issuer.clone());
    http_client_fn(move |_, _| connector.clone())
}

impl HttpConnector for Issuer {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let issuer = self.clone();
        let exchange = async move {
            let request = request.try_into_http1x().map_err(Fault::other)?;
            let request = request.map(|body| Bytes::copy_from_slice(body.bytes().unwrap_or_default()));
            let response: http::Response<aws_smithy_types::body::SdkBody> =
                issuer.exchange(request).await?.map(Into::into);
            HttpResponse::try_from(response).map_err(Fault::other)
        };
        HttpConnectorFuture::new(async { exchange.await.map_err(|fault| ConnectorError::other(fault.into(), None)) })
    }
}
