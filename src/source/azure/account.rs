//! Which storage account a URI means, where it is, and which of the user's settings are about it.

use std::collections::BTreeMap;

use crate::error::{Fault, Result, printable};
use crate::source::Settings;
use crate::source::objects::{is_bucket_name, parse_endpoint, variable};

pub const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
/// A URI may come from someone else's manifest, so only Microsoft's hosts get a user's tokens unasked.
const SUFFIXES: [&str; 4] =
    ["core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net", "fabric.microsoft.com"];
/// What `UseDevelopmentStorage=true` stands for. The key is the one that Microsoft publishes for its emulators.
const DEVELOPMENT: &str = "AccountName=devstoreaccount1;BlobEndpoint=http://127.0.0.1:10000/devstoreaccount1;\
    AccountKey=Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

/// Not `Debug`: it holds credentials.
pub struct Account {
    pub name: String,
    /// Without a final slash.
    pub endpoint: String,
    /// As Hadoop's properties name it.
    host: String,
    properties: BTreeMap<String, String>,
    /// The connection string's fields by their names in lower case, unless it is of another account.
    connection: BTreeMap<String, String>,
    /// The `AZURE_STORAGE_*` variables name no other account.
    owns_variables: bool,
}

impl Account {
    /// `host` is that of the URI, if it has one.
    pub fn load(host: Option<&str>, settings: &Settings) -> Result<Self> {
        let mut connection = fields(&variable(CONNECTION_STRING).unwrap_or_default());
        if connection.get("usedevelopmentstorage").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            connection = fields(DEVELOPMENT);
        }
        let connected = connection.get("accountname").cloned().or_else(|| account_at(connection.get("blobendpoint")?));
        let address = variable("AZURE_STORAGE_SERVICE_ENDPOINT").or_else(|| variable("AZURE_STORAGE_ENDPOINT"));
        let named = variable("AZURE_STORAGE_ACCOUNT").or_else(|| variable("AZURE_STORAGE_ACCOUNT_NAME"));
        let named = named.or_else(|| account_at(address.as_ref()?));
        let mut labels = host.unwrap_or_default().splitn(3, '.').map(str::to_owned);
        let name = labels.next().filter(|_| host.is_some()).or(connected.clone()).or(named.clone());
        let name = name.filter(|name| is_bucket_name(name)).ok_or_else(|| {
            Fault::other("no storage account is named")
                .hint("Set `AZURE_STORAGE_ACCOUNT`, or write `abfss://container@account.dfs.core.windows.net/path`")
        })?;
        if connected.is_some_and(|connected| connected != name) {
            connection.clear();
        }
        let owns_variables = named.is_none_or(|named| named == name);
        let stated = connection.get("blobendpoint").cloned().or(address.filter(|_| owns_variables));
        let own_suffix = connection.get("endpointsuffix").map_or(SUFFIXES[0], String::as_str);
        let suffix = labels.nth(1).unwrap_or_else(|| own_suffix.to_owned());
        let host = host.map_or_else(|| format!("{name}.dfs.{suffix}"), str::to_owned);
        if stated.is_none() && suffix != own_suffix && !SUFFIXES.contains(&&*suffix) {
            return Err(Fault::other(format!("`{}` is not a host of Azure's storage", printable(&host)))
                .hint("Name the server in `AZURE_STORAGE_SERVICE_ENDPOINT`"));
        }
        let endpoint = parse_endpoint(&stated.unwrap_or_else(|| format!("{name}.blob.{suffix}")), "https");
        let endpoint = endpoint.map_err(|why| Fault::other(format!("the Azure endpoint {why}")))?;
        let endpoint = endpoint.as_str().trim_end_matches('/').to_owned();
        Ok(Self { name, endpoint, host, properties: settings.hadoop()?, connection, owns_variables })
    }

    /// The value of `fs.azure.<key>`, where the account's own wins over the general one.
    pub fn property(&self, key: &str) -> Option<String> {
        let names = [format!("fs.azure.{key}.{}", self.host), format!("fs.azure.{key}")];
        let value = names.iter().find_map(|name| self.properties.get(name))?.trim();
        (!value.is_empty()).then(|| value.to_owned())
    }

    pub fn connection_field(&self, name: &str) -> Option<String> {
        self.connection.get(name).cloned()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        variable(name).filter(|_| self.owns_variables)
    }
}

fn fields(text: &str) -> BTreeMap<String, String> {
    let pairs = text.split(';').filter_map(|field| field.split_once('='));
    pairs.map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned())).collect()
}

/// An emulator has the account in its path, and Azure in its host.
fn account_at(endpoint: &str) -> Option<String> {
    let url = parse_endpoint(endpoint, "https").ok()?;
    let in_path = url.path_segments()?.find(|segment| !segment.is_empty());
    in_path.or_else(|| url.domain()?.split('.').next()).map(str::to_owned)
}
