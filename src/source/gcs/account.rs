//! Google's files of credentials, and how each type gets a token. <https://google.aip.dev/auth/4117> describes federation.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use object_store::gcp::GoogleCloudStorageBuilder;
use serde::Deserialize;
use serde_json::json;

use super::credentials::SIGN_IN;
use super::subject::{Reader, Subject};
use crate::error::{Cause, During, Fault, Result, printable};
use crate::source::objects::{Lease, Secret, read_token};

/// It covers both storage and impersonation.
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
/// That of the tokens which the library signs.
const SIGNED_LIFE: Duration = Duration::from_hours(1);

/// What a file of any type has, as far as it is needed here. Not `Debug`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Account {
    r#type: String,
    client_email: Option<String>,
    private_key: String,
    private_key_id: String,
    client_id: Option<String>,
    client_secret: Option<String>,
    refresh_token: String,
    #[serde(alias = "token_url")]
    token_uri: Option<String>,
    audience: String,
    subject_token_type: String,
    credential_source: Subject,
    workforce_pool_user_project: Option<String>,
    source_credentials: Option<Box<Self>>,
    service_account_impersonation_url: Option<String>,
    delegates: Option<Vec<String>>,
}

impl Account {
    /// What these credentials are, if no token can be had with them.
    pub fn unsupported(&self) -> Option<String> {
        match (&*self.r#type, &self.source_credentials) {
            ("service_account" | "authorized_user", _) => None,
            ("external_account", _) => self.credential_source.unsupported().map(|key| format!("sourced by `{key}`")),
            // The source's own identity would be used in place of the one that was meant.
            ("impersonated_service_account", _) if self.service_account_impersonation_url.is_none() => {
                Some("impersonated without a `service_account_impersonation_url`".to_owned())
            }
            ("impersonated_service_account", Some(source)) => source.unsupported(),
            (kind, _) => Some(format!("of the type `{}`", printable(kind))),
        }
    }

    /// The service account or the provider of identities that the store sees.
    pub fn name(&self) -> Option<&str> {
        let impersonated = self.service_account_impersonation_url.as_deref().and_then(|url| {
            let (_, name) = url.strip_suffix(":generateAccessToken")?.rsplit_once('/')?;
            Some(name)
        });
        impersonated.or(self.client_email.as_deref()).or(Some(&*self.audience).filter(|name| !name.is_empty()))
    }

    pub async fn token(&self, reader: &Reader) -> Result<Lease> {
        let own = match (&*self.r#type, &self.source_credentials) {
            ("service_account", _) => self.sign().await,
            ("external_account", _) => self.exchange(reader).await,
            ("impersonated_service_account", Some(source)) => Box::pin(source.token(reader)).await,
            _ => self.refresh(reader).await,
        }?;
        let (Some(url), Secret::Bearer(token)) = (&self.service_account_impersonation_url, &own.secret) else {
            return Ok(own);
        };
        let request = http::Request::post(url).header(AUTHORIZATION, format!("Bearer {token}"));
        let body = json!({"scope": [SCOPE], "delegates": self.delegates.as_deref().unwrap_or_default()}).to_string();
        read_token(&reader.issuer.ask(request.header(CONTENT_TYPE, "application/json"), body).await?)
    }

    /// This contacts nothing.
    async fn sign(&self) -> Result<Lease> {
        let Self { client_email, private_key, private_key_id, .. } = self;
        let key = json!({"client_email": client_email, "private_key": private_key, "private_key_id": private_key_id});
        let invalid = |_| Cause::Refused.fault("the private key is missing or not valid");
        let expires = Some(SystemTime::now() + SIGNED_LIFE);
        let builder = GoogleCloudStorageBuilder::new().with_bucket_name("unused");
        let store = builder.with_service_account_key(key.to_string()).build().map_err(invalid)?;
        let token = store.credentials().get_credential().await.map_err(invalid)?;
        Ok(Lease { secret: Secret::Bearer(token.bearer.clone()), expires })
    }

    async fn refresh(&self, reader: &Reader) -> Result<Lease> {
        let request = http::Request::post(self.token_uri.as_deref().unwrap_or("https://oauth2.googleapis.com/token"));
        let form = vec![
            ("grant_type", "refresh_token".to_owned()),
            ("client_id", self.client_id.clone().unwrap_or_default()),
            ("client_secret", self.client_secret.clone().unwrap_or_default()),
            ("refresh_token", self.refresh_token.clone()),
        ];
        let token = reader.issuer.post_form(request, form).await;
        token.map_err(|fault| Fault { hint: fault.hint.clone().or(Some(SIGN_IN.into())), ..fault })
    }

    /// Trades another provider's token for one of Google's.
    async fn exchange(&self, reader: &Reader) -> Result<Lease> {
        let mut request =
            http::Request::post(self.token_uri.as_deref().unwrap_or("https://sts.googleapis.com/v1/token"));
        let mut form = vec![
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange".to_owned()),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token".to_owned()),
            ("scope", SCOPE.to_owned()),
            ("audience", self.audience.clone()),
            ("subject_token_type", self.subject_token_type.clone()),
            ("subject_token", reader.token_of(&self.credential_source).await.during(|| "its `credential_source`")?),
        ];
        // A client's id already tells Google which project is meant.
        if let Some(client) = &self.client_id {
            let login =
                BASE64_STANDARD.encode(format!("{client}:{}", self.client_secret.as_deref().unwrap_or_default()));
            request = request.header(AUTHORIZATION, format!("Basic {login}"));
        } else if let Some(project) = &self.workforce_pool_user_project {
            form.push(("options", json!({"userProject": project}).to_string()));
        }
        reader.issuer.post_form(request, form).await
    }
}
