//! The environment variables that bear on reading a source, and what each of them is.

use crate::resource::hadoop::FORWARDED_PREFIX;

/// A name is what the first row that fits it says.
pub static VARIABLES: &[Variable] = &[
    // For any source.
    verbatim_paths("HOME").leading_to_programs(),
    text("TZ"),
    path("NETRC"),
    path("SSL_CERT_FILE"),
    verbatim_paths("SSL_CERT_DIR"),
    text("http_proxy"),
    text("HTTP_PROXY"),
    text("https_proxy"),
    text("HTTPS_PROXY"),
    text("all_proxy"),
    text("ALL_PROXY"),
    text("no_proxy"),
    text("NO_PROXY"),
    // For Hadoop.
    family(FORWARDED_PREFIX),
    path("HADOOP_CONF_DIR"),
    path("HADOOP_HOME"),
    path("HADOOP_TOKEN_FILE_LOCATION"),
    text("HADOOP_USER_NAME"),
    verbatim_paths("KRB5CCNAME"),
    verbatim_paths("KRB5_CONFIG"),
    // For AWS.
    path("AWS_CA_BUNDLE"),
    path("AWS_CONFIG_FILE").leading_to_programs(),
    path("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    path("AWS_SHARED_CREDENTIALS_FILE").leading_to_programs(),
    path("AWS_WEB_IDENTITY_TOKEN_FILE"),
    family("AWS_"),
    // For Azure.
    path("AZURE_CONFIG_DIR").leading_to_programs(),
    path("AZURE_FEDERATED_TOKEN_FILE"),
    family("AZURE_"),
    family("IDENTITY_"),
    // For Google.
    path("CLOUDSDK_CONFIG"),
    path("GOOGLE_APPLICATION_CREDENTIALS"),
    family("CLOUDSDK_"),
    family("GCE_METADATA_"),
    family("GOOGLE_"),
    family("NO_GCE_CHECK"),
    family("STORAGE_EMULATOR_HOST"),
    // For the Hugging Face Hub.
    text("HF_ENDPOINT"),
    path("HF_HOME"),
    text("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
    text("HF_TOKEN"),
    path("HF_TOKEN_PATH"),
    text("HUGGING_FACE_HUB_TOKEN"),
    path("XDG_CACHE_HOME"),
    // Where the logins for registries are, and what their credential helpers need.
    path("DOCKER_CONFIG").for_registries().leading_to_programs(),
    path("REGISTRY_AUTH_FILE").for_registries().leading_to_programs(),
    verbatim_paths("XDG_RUNTIME_DIR").for_registries().leading_to_programs(),
    text("DBUS_SESSION_BUS_ADDRESS").for_registries(),
    text("GNUPGHOME").for_registries(),
    text("PASSWORD_STORE_DIR").for_registries(),
];

pub struct Variable {
    pub name: &'static str,
    pub kind: VariableKind,
    /// It is passed on only for a registry, since tasks that differ in it cannot share a worker.
    pub is_for_registries: bool,
    /// It leads to files that may name a program which issues credentials.
    pub leads_to_programs: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VariableKind {
    Text,
    /// Stands for all variables whose names begin with this one's. They hold text.
    Family,
    /// One path, which is made absolute for a worker.
    Path,
    /// It is passed on as it is. It may hold several paths between colons, or one after a type such as `FILE:`.
    VerbatimPaths,
}

impl Variable {
    pub fn named(name: &str) -> Option<&'static Self> {
        VARIABLES.iter().find(|variable| match variable.kind {
            VariableKind::Family => name.starts_with(variable.name) && !name.contains(['=', '\0']),
            _ => name == variable.name,
        })
    }

    const fn for_registries(self) -> Self {
        Self { is_for_registries: true, ..self }
    }

    const fn leading_to_programs(self) -> Self {
        Self { leads_to_programs: true, ..self }
    }
}

const fn text(name: &'static str) -> Variable {
    Variable { name, kind: VariableKind::Text, is_for_registries: false, leads_to_programs: false }
}

const fn family(prefix: &'static str) -> Variable {
    Variable { kind: VariableKind::Family, ..text(prefix) }
}

const fn path(name: &'static str) -> Variable {
    Variable { kind: VariableKind::Path, ..text(name) }
}

const fn verbatim_paths(name: &'static str) -> Variable {
    Variable { kind: VariableKind::VerbatimPaths, ..text(name) }
}
