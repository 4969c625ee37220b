//! Each way to get a token from Google or Azure. Every test has loopback as its whole network, and mocks as the
//! services that issue.

use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::cloud_mocks::Cloud;
use crate::s3_mock::{Mock, Reply, Request};
use crate::support::*;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

fn issue(request: &Request) -> Reply {
    match request.target.rsplit('/').next().unwrap() {
        "reader@project:generateAccessToken" => {
            Reply::ok(r#"{"accessToken": "hidden-reader", "expireTime": "2100-01-01T00:00:00Z"}"#)
        }
        "other@project:generateAccessToken" => {
            Reply::ok(r#"{"error": {"message": "hidden", "status": "PERMISSION_DENIED"}}"#).status(403)
        }
        _ if request.body.contains("wrong") => {
            Reply::ok(r#"{"error": "invalid_grant", "error_description": "hidden"}"#).status(400)
        }
        _ => Reply::ok(r#"{"access_token": "hidden-issued", "expires_in": 3600}"#),
    }
}

impl Cloud {
    /// With a store that takes any token but `revoked`.
    fn of_tokens(config: &str) -> Option<Self> {
        private_network().then_some(())?;
        let store = Mock::start(|request| match request.header("authorization") {
            "" | "Bearer revoked" => Reply::error(401, "AuthenticationRequired", ""),
            _ => Reply::object("data").with("x-goog-generation", "1"),
        });
        let metadata = Mock::start(|_| Reply::ok(r#"{"access_token": "hidden-machine", "expires_in": "3600"}"#));
        let issuer = Mock::start(issue);
        let mut sandbox = Sandbox::new();
        let variables = [
            ("GCE_METADATA_HOST", metadata.endpoint.replace("http://", "")),
            ("NO_GCE_CHECK", String::new()),
            ("AZURE_POD_IDENTITY_AUTHORITY_HOST", metadata.endpoint.clone()),
            ("AZURE_TOKEN_CREDENTIALS", String::new()),
            ("AZURE_AUTHORITY_HOST", issuer.endpoint.clone()),
            ("AZURE_STORAGE_SERVICE_ENDPOINT", format!("{}/account", store.endpoint)),
        ];
        sandbox.environment.extend(variables.map(|(name, value)| (name.to_owned(), value)));
        Some(Self { node: Node::start_in(sandbox, config), store, metadata, issuer })
    }

    fn google(&self, options: &str) -> Command {
        let root = &self.store.endpoint;
        self.node.sh(&format!("sidefs run -D fs.gs.storage.root.url={root} {options} --files gs://bucket/f -- cat f"))
    }

    /// As [`Self::google`], with this file of credentials.
    fn google_with(&self, credentials: &Value) -> Command {
        self.node.write("google/key.json", credentials.to_string());
        let mut run = self.google("");
        run.env("GOOGLE_APPLICATION_CREDENTIALS", "google/key.json");
        run
    }

    /// An `external_account`, as `gcloud iam workload-identity-pools create-cred-config` writes it.
    fn federated(&self, source: Value) -> Value {
        json!({
            "type": "external_account",
            "audience": "//iam/pool",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": format!("{}/v1/token", self.issuer.endpoint),
            "credential_source": source,
        })
    }

    fn impersonating(&self, name: &str, mut credentials: Value) -> Value {
        let url = format!("{}/v1/projects/-/serviceAccounts/{name}:generateAccessToken", self.issuer.endpoint);
        credentials["service_account_impersonation_url"] = url.into();
        credentials
    }

    fn azure(&self, options: &str) -> Command {
        self.node.sh(&format!("sidefs run {options} --files az://container/f -- cat f"))
    }

    fn last_form(&self) -> String {
        self.issuer.seen().pop().unwrap().body
    }
}

#[test]
fn google_takes_a_service_accounts_key_or_a_token() {
    let (Some(cloud), true) = (Cloud::of_tokens(""), needs(&["openssl"])) else { return };
    let write_key = |key: String| {
        let file = json!({"type": "service_account", "client_email": "job@project", "private_key_id": "1", "private_key": key});
        cloud.node.write("key.json", file.to_string());
    };
    let mut by_variable = cloud.google("");
    by_variable.env("GOOGLE_APPLICATION_CREDENTIALS", "key.json");
    write_key("hidden".to_owned());
    cloud.assert_refused(&mut by_variable, &["`job@project` in `GOOGLE_APPLICATION_CREDENTIALS`", "private key"]);
    write_key(cloud.node.sh("openssl genpkey -algorithm RSA").ok());
    for run in [&mut by_variable, &mut cloud.google("-D fs.gs.auth.service.account.json.keyfile=$PWD/key.json")] {
        let claims = URL_SAFE_NO_PAD.decode(cloud.token_of(run).split('.').nth(1).unwrap()).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&claims).unwrap()["sub"], "job@project");
    }

    let mut paying = cloud.google("-D fs.gs.requester.pays.mode=ENABLED -D fs.gs.project.id=mine");
    assert_eq!(cloud.token_of(paying.env("CLOUDSDK_AUTH_ACCESS_TOKEN", "hidden-own")), "hidden-own");
    assert!(cloud.store.seen().iter().any(|request| request.header("x-goog-user-project") == "mine"));
    cloud.assert_refused(
        paying.env("CLOUDSDK_AUTH_ACCESS_TOKEN", "revoked"),
        &["in `CLOUDSDK_AUTH_ACCESS_TOKEN`", "401"],
    );
}

#[test]
fn google_takes_the_logins_that_gcloud_left() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let sign_in = |file: &str, token: &str| {
        let login = json!({"type": "authorized_user", "refresh_token": token, "token_uri": cloud.issuer.endpoint});
        cloud.node.write(&format!(".config/gcloud/{file}"), login.to_string());
    };
    cloud.node.write(".config/gcloud/active_config", "work\n");
    cloud.node.write(".config/gcloud/configurations/config_work", "[core]\naccount = me@corp\n");
    sign_in("legacy_credentials/me@corp/adc.json", "hidden-wrong");
    cloud.assert_refused(&mut cloud.google(""), &["gcloud's login as `me@corp`", "invalid_grant", "gcloud auth login"]);
    sign_in("application_default_credentials.json", "hidden-default");
    assert_eq!(cloud.token_of(&mut cloud.google("")), "hidden-issued");
    assert!(cloud.last_form().contains("refresh_token=hidden-default"));
    let mut emulated = cloud.node.sh("sidefs run --files gs://bucket/f -- true");
    cloud.assert_refused(emulated.env("STORAGE_EMULATOR_HOST", &cloud.store.endpoint), &["no credentials are sent"]);
}

#[test]
fn google_exchanges_a_token_from_a_file() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let mut account = cloud.federated(json!({"file": cloud.node.path("token")}));
    let mut run = cloud.google_with(&account);
    cloud.assert_refused(&mut run, &["`//iam/pool` in `GOOGLE_APPLICATION_CREDENTIALS`", "No such file"]);
    cloud.node.write("token", "hidden-wrong");
    cloud.assert_refused(&mut run, &["`//iam/pool`", "invalid_grant"]);
    cloud.node.write("token", "hidden-jwt\n");
    assert_eq!(cloud.token_of(&mut run), "hidden-issued");
    let form = || url::form_urlencoded::parse(cloud.last_form().as_bytes()).into_owned().collect::<Value>();
    let expected = json!({
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "scope": SCOPE,
        "audience": "//iam/pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "subject_token": "hidden-jwt",
    });
    assert_eq!(form(), expected);

    account["workforce_pool_user_project"] = "mine".into();
    cloud.token_of(&mut cloud.google_with(&account));
    assert_eq!(form()["options"], r#"{"userProject":"mine"}"#);
    (account["client_id"], account["client_secret"]) = ("me".into(), "secret".into());
    cloud.token_of(&mut cloud.google_with(&account));
    assert_eq!(form(), expected);
    assert_eq!(cloud.issuer.seen().pop().unwrap().header("authorization"), "Basic bWU6c2VjcmV0");
}

#[test]
fn a_pod_has_google_and_azure_sent_only_its_own_files() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    cloud.assert_confined(|path| cloud.google_with(&cloud.federated(json!({"file": path}))));
    cloud.node.write("node/key.json", cloud.node.sh("cat google/key.json").ok());
    let keyfile = |folder| cloud.google(&format!("-D fs.gs.auth.service.account.json.keyfile=$PWD/{folder}/key.json"));
    cloud.assert_refused(&mut cloud.in_pod("", &keyfile("node")), &["node/key.json`: No such file"]);
    cloud.token_of(&mut cloud.in_pod("cp google/key.json pod", &keyfile("link")));

    let Some(cloud) = Cloud::of_tokens("") else { return };
    cloud.assert_confined(|path| {
        let mut run = cloud.azure("");
        run.envs([("AZURE_TENANT_ID", "tenant"), ("AZURE_CLIENT_ID", "app"), ("AZURE_FEDERATED_TOKEN_FILE", path)]);
        run
    });
}

#[test]
fn a_pod_has_no_server_sent_a_login_that_only_the_node_sees() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let server = Mock::start(|_| Reply::error(401, "", "").with("WWW-Authenticate", "Basic realm=\"r\""));
    let (url, host) = (&server.endpoint, server.endpoint.replace("http://", ""));
    let property = "<property><name>fs.s3a.access.key</name><value>node</value></property>\
                    <property><name>fs.s3a.secret.key</name><value>s</value></property>";
    cloud.node.write("node/netrc", "machine 127.0.0.1 login me password node");
    cloud.node.write("node/auth.json", json!({"auths": {&host: {"auth": "bWU6bm9kZQ=="}}}).to_string());
    cloud.node.write("node/keys", "[default]\naws_access_key_id = node\naws_secret_access_key = s");
    cloud.node.write("node/site.xml", format!("<configuration>{property}</configuration>"));
    let include = format!("<include href='{}'/>", cloud.node.path("node/site.xml").display());
    cloud.node.write("conf/core-site.xml", format!("<configuration>{include}</configuration>"));
    let logins = [
        ("NETRC=node/netrc", format!("{url}/f")),
        ("HF_TOKEN_PATH=node/token", "hf://org/model/f".to_owned()),
        ("REGISTRY_AUTH_FILE=node/auth.json", format!("oci://{host}/m:1")),
        ("AWS_SHARED_CREDENTIALS_FILE=node/keys", "s3://bucket/f".to_owned()),
        ("HADOOP_CONF_DIR=conf", "s3://bucket/f".to_owned()),
    ];
    let signed = || server.seen().iter().filter(|it| !it.header("authorization").is_empty()).count();
    for (variable, uri) in logins {
        let run = format!("AWS_ENDPOINT_URL={url} HF_ENDPOINT={url} {variable} sidefs run --files {uri} -- true");
        let (mut run, before) = (cloud.node.sh(&run), signed());
        cloud.in_pod("", &run).exits(125);
        assert_eq!(signed(), before, "{variable}");
        run.exits(125);
        assert!(signed() > before, "{variable}");
    }
}

#[test]
fn a_file_is_refused_by_name_once_its_root_is_unknown() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    cloud.node.write("token", "hidden-jwt");
    let mut create = cloud.node.sh("sidefs container create --fetch demand --files az://container/f");
    create.envs([("AZURE_TENANT_ID", "tenant"), ("AZURE_CLIENT_ID", "app"), ("AZURE_FEDERATED_TOKEN_FILE", "token")]);
    let work = cloud.in_pod("", &create).ok();
    cloud.node.sh(&format!("sidefs reload; ! cat {work}/f")).ok();
    let why = cloud.node.sh(&format!("sidefs why {work}/f")).ok();
    assert!(why.contains("token`: the node does not know your root directory"), "{why}");
}

#[test]
fn google_fetches_no_url_with_a_host_header_or_for_a_confined_requester() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let from =
        |headers| cloud.google_with(&cloud.federated(json!({"url": cloud.metadata.endpoint, "headers": headers})));
    cloud.assert_refused(&mut from(json!({"hOst": "other"})), &["must not have a `Host`"]);
    cloud.assert_refused(&mut cloud.in_pod("", &from(json!({}))), &["its `url` is not fetched"]);
    assert!(cloud.metadata.seen().is_empty());
}

#[test]
fn google_exchanges_a_token_from_a_url_that_the_node_allows() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let from = |cloud: &Cloud, field: &str| {
        let format = json!({"type": "json", "subject_token_field_name": field});
        let source = json!({"url": cloud.metadata.endpoint, "headers": {"Metadata": "True"}, "format": format});
        cloud.google_with(&cloud.federated(source))
    };
    cloud.assert_refused(&mut from(&cloud, "id_token"), &["`credential_source`: it holds no token"]);
    assert_eq!(cloud.token_of(&mut from(&cloud, "access_token")), "hidden-issued");
    assert!(cloud.last_form().ends_with("subject_token=hidden-machine"));
    assert_eq!(cloud.metadata.seen().pop().unwrap().header("metadata"), "True");

    let proxy = Mock::start(|_| Reply::error(403, "", ""));
    from(&cloud, "access_token").env("http_proxy", &proxy.endpoint).exits(125);
    let has_asked =
        |server: &Mock| proxy.seen().iter().any(|it| it.target.starts_with(&format!("{}/", server.endpoint)));
    assert!(has_asked(&cloud.issuer) && !has_asked(&cloud.metadata));

    let Some(cloud) = Cloud::of_tokens("allowed_prefixes = ['gs://bucket/']") else { return };
    cloud.assert_refused(&mut from(&cloud, "access_token"), &["`credential_source`", "`allowed_prefixes`"]);
    assert!(cloud.metadata.seen().is_empty());
}

#[test]
fn google_impersonates_a_service_account() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    cloud.node.write("token", "hidden-jwt");
    let login = json!({"type": "authorized_user", "refresh_token": "hidden", "token_uri": cloud.issuer.endpoint});
    let of_user =
        json!({"type": "impersonated_service_account", "source_credentials": login, "delegates": ["between"]});
    let federated = cloud.federated(json!({"file": cloud.node.path("token")}));
    for (account, delegates) in [(of_user, json!(["between"])), (federated, json!([]))] {
        let mut run = cloud.google_with(&cloud.impersonating("other@project", account.clone()));
        cloud.assert_refused(&mut run, &["the credentials of `other@project`", "403, PERMISSION_DENIED"]);
        let mut run = cloud.google_with(&cloud.impersonating("reader@project", account));
        assert_eq!(cloud.token_of(&mut run), "hidden-reader");
        let asked = cloud.issuer.seen().pop().unwrap();
        assert_eq!(asked.header("authorization"), "Bearer hidden-issued");
        assert_eq!(asked.body.parse::<Value>().unwrap(), json!({"scope": [SCOPE], "delegates": delegates}));
    }
}

#[test]
fn googles_other_kinds_of_credentials_are_refused_by_name() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let aws = cloud.federated(json!({"environment_id": "aws1", "url": cloud.metadata.endpoint}));
    let program = cloud.federated(json!({"executable": {"command": "/bin/true"}}));
    let of = |source| json!({"type": "impersonated_service_account", "source_credentials": source});
    let kinds = [
        (aws, "environment_id"),
        (cloud.impersonating("reader@project", of(program)), "executable"),
        (
            of(json!({"type": "authorized_user", "token_uri": cloud.issuer.endpoint})),
            "service_account_impersonation_url",
        ),
        (cloud.federated(json!({"certificate": {}})), "certificate"),
        (json!({"type": "external_account_authorized_user"}), "external_account_authorized_user"),
    ];
    for (account, name) in kinds {
        cloud.assert_refused(&mut cloud.google_with(&account), &[&format!("`{name}`, which is not supported")]);
    }
    assert!(cloud.metadata.seen().is_empty() && cloud.issuer.seen().is_empty());
}

#[test]
fn azure_takes_an_applications_secret_or_federated_token() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let run = |name: &str, value: &str| {
        let mut run = cloud.azure("");
        run.envs([("AZURE_TENANT_ID", "tenant"), ("AZURE_CLIENT_ID", "app"), (name, value)]);
        run
    };
    assert_eq!(cloud.token_of(&mut run("AZURE_CLIENT_SECRET", "hidden-secret")), "hidden-issued");
    let [asked] = &cloud.issuer.seen()[..] else { panic!("{:?}", cloud.issuer.seen()) };
    assert!(asked.target == "/tenant/oauth2/v2.0/token" && asked.body.contains("client_secret=hidden-secret"));
    cloud.assert_refused(&mut run("AZURE_CLIENT_SECRET", "hidden-wrong"), &["application `app`", "invalid_grant"]);
    cloud.node.write("token", "hidden-jwt\n");
    cloud.token_of(&mut run("AZURE_FEDERATED_TOKEN_FILE", "token"));
    assert!(cloud.last_form().contains("client_assertion=hidden-jwt&"));
    cloud.assert_refused(&mut run("AZURE_CLIENT_CERTIFICATE_PATH", "c"), &["CERTIFICATE_PATH` is not supported"]);

    let hadoop = |class: &str| {
        let (key, url) = ("-D fs.azure.account", &cloud.issuer.endpoint);
        cloud.azure(&format!(
            "{key}.auth.type=OAuth {key}.oauth.provider.type=a.{class} {key}.oauth2.client.id=job \
             {key}.oauth2.client.secret=s {key}.oauth2.client.endpoint={url}/tenant/oauth2/token"
        ))
    };
    cloud.token_of(&mut hadoop("ClientCredsTokenProvider"));
    assert!(cloud.last_form().contains("client_id=job&resource="));
    cloud.assert_refused(&mut hadoop("UserPasswordTokenProvider"), &["`UserPasswordTokenProvider` is not supported"]);
    let mut foreign = cloud.node.sh("sidefs run --files abfss://c@other.dfs.localhost/f -- true");
    cloud.assert_refused(&mut foreign, &["is not a host of Azure's storage"]);
}

#[test]
fn azure_asks_its_cli_if_that_is_signed_in() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    cloud.node.write(".azure/azureProfile.json", "\u{feff}{\"subscriptions\": [{\"user\": {}}]}");
    let install = |script: &str| {
        cloud.node.sh("printf '#!/bin/sh\\n%s' \"$0\" > bin/az; chmod +x bin/az").arg(script).ok();
    };
    install("echo hidden; echo hidden >&2; exit 1");
    cloud.assert_refused(&mut cloud.azure(""), &["the credentials of `az login`", "get-access-token"]);
    install(r#"echo '{"accessToken": "hidden-cli", "expires_on": 4102444800}'"#);
    assert_eq!(cloud.token_of(&mut cloud.azure("")), "hidden-cli");
}

#[test]
fn the_machines_identity_is_lent_only_where_the_node_allows_it() {
    for config in ["", "instance_credentials = true"] {
        let Some(cloud) = Cloud::of_tokens(config) else { return };
        let mut in_app_service = cloud.azure("");
        in_app_service.envs([("IDENTITY_ENDPOINT", &*cloud.metadata.endpoint), ("IDENTITY_HEADER", "hidden-header")]);
        let by_hadoop = "-D fs.azure.account.auth.type=OAuth -D fs.azure.account.oauth.provider.type=MsiTokenProvider";
        let runs = [cloud.google(""), cloud.azure(""), in_app_service, cloud.azure(by_hadoop)];
        if config.is_empty() {
            runs.into_iter().for_each(|mut run| cloud.assert_refused(&mut run, &["`instance_credentials` is off"]));
            assert!(cloud.metadata.seen().is_empty());
            continue;
        }
        cloud.assert_refused(cloud.google("").env("NO_GCE_CHECK", "true"), &["`NO_GCE_CHECK`"]);
        cloud.assert_refused(cloud.azure("").env("AZURE_TOKEN_CREDENTIALS", "dev"), &["`AZURE_TOKEN_CREDENTIALS`"]);
        assert!(cloud.metadata.seen().is_empty());
        for (mut run, header) in runs.into_iter().zip(["metadata-flavor", "metadata", "x-identity-header", "metadata"])
        {
            assert_eq!(cloud.token_of(&mut run), "hidden-machine");
            assert!(!cloud.metadata.seen().pop().unwrap().header(header).is_empty());
        }
    }
}

/// Has the user's settings name a program for each of AWS, Azure and registries. Each only adds its name to `ran`.
fn name_programs(node: &Node) {
    node.write(".aws/config", "[default]\ncredential_process = vend");
    node.write(".azure/azureProfile.json", r#"{"subscriptions": [{"user": {}}]}"#);
    node.write(".docker/config.json", r#"{"credsStore": "vend"}"#);
    for name in ["vend", "az", "docker-credential-vend"] {
        node.write(&format!("bin/{name}"), format!("#!/bin/sh\ncat; echo {name} >> $HOME/ran; exit 1"));
        node.sh(&format!("chmod +x bin/{name}")).ok();
    }
}

#[test]
fn a_shared_node_runs_no_program_for_a_requester_with_other_mounts_or_another_network() {
    let Some(cloud) = Cloud::of_tokens("") else { return };
    let server = Mock::start(|_| Reply::error(401, "", "").with("WWW-Authenticate", "Basic realm=\"r\""));
    name_programs(&cloud.node);
    let artifact = format!("{}/m:1", server.endpoint.replace("http", "oci"));
    let sources = [("s3://bucket/f", "vend"), ("az://container/f", "az"), (&artifact, "docker-credential-vend")];
    for (uri, program) in sources {
        let run = format!("env AWS_ENDPOINT_URL={} sidefs run --files {uri} -- true", server.endpoint);
        for confinement in ["unshare --mount", "unshare --net"] {
            cloud.node.sh(&format!("{confinement} {run}")).fails(&["is not run where the node has other mounts"]);
        }
        assert!(!cloud.node.path("ran").exists(), "{uri}");
        cloud.node.sh(&run).exits(125);
        assert_eq!(cloud.node.sh("sort -u ran; rm ran").ok(), program);
    }
}

#[test]
fn a_worker_gets_a_path_only_for_a_program_and_not_at_its_start() {
    let Some(cloud) = Cloud::of_tokens("instance_credentials = true") else { return };
    name_programs(&cloud.node);
    // A worker keeps its token, so each token stands for one worker.
    let run = format!("sidefs run -D fs.gs.storage.root.url={} --files gs://bucket/f -- cat f", cloud.store.endpoint);
    cloud.token_of(&mut cloud.node.sh(&format!("PATH=$PATH:/one {run} > first; PATH=$PATH:/two {run}")));
    assert_eq!(cloud.metadata.seen().len(), 1);

    cloud.node.write("bin/az", "#!/bin/sh\ncat /proc/$PPID/environ > $HOME/first; exit 1");
    cloud.azure("").fails(&["get-access-token"]);
    assert_eq!(cloud.node.sh("cut -z -d = -f 1 first | tr '\\0' '\\n' | grep -x -e HOME -e PATH").ok(), "HOME");
}

#[test]
fn a_container_cannot_pose_as_the_host_of_another() {
    let Some(cloud) = Cloud::of_tokens("allowed_prefixes = ['abfs://account/']") else { return };
    let read = |uri: &str| {
        let mut run = cloud.node.sh(&format!("sidefs run --files {uri} -- cat f"));
        run.env("AZURE_STORAGE_KEY", "a2V5");
        run
    };
    read("abfs://secret@account/f").fails(&["does not start with the name of a container"]);
    assert!(cloud.store.seen().is_empty());
    assert_eq!(read("abfs://account/f").ok(), "data");
}

/// The address is one of this test's own loopback device, in a network that has nothing else.
#[test]
fn no_protocol_reaches_a_link_local_address_unless_the_node_lends_its_role() {
    const ADDRESS: &str = "169.254.7.7";
    if !needs_root() {
        return;
    }
    private_mounts_with_fuse();
    let files = Sandbox::new();
    files.write("hosts", format!("127.0.0.1 localhost\n{ADDRESS} near.test\n"));
    files.sh("mount --bind hosts /etc/hosts").ok();
    let Some(cloud) = Cloud::of_tokens("") else { return };
    files.sh(&format!("ip address add {ADDRESS}/32 dev lo")).ok();
    let near = Mock::start_at(ADDRESS, |_| Reply::object("data"));
    let (literal, named) = (&near.endpoint, near.endpoint.replace(ADDRESS, "near.test"));
    let target = format!("{literal}/f");
    let redirect = Mock::start(move |_| Reply::ok("").status(302).with("Location", &target));
    let cat = |variable: &str, uri: &str| format!("no_proxy= NO_PROXY= {variable} sidefs run --files {uri}/f -- cat f");
    let runs = [
        cat("", literal),
        cat("", &named),
        cat("", &redirect.endpoint),
        cat(&format!("http_proxy={literal}"), "http://localhost:1"),
        cat(&format!("http_proxy={named}"), "http://localhost:1"),
        cat(&format!("AWS_ENDPOINT_URL={named}"), "s3://bucket"),
    ];
    let others = [named.replace("http", "oci") + "/m:1", named.replace("http", "webhdfs")].map(|uri| cat("", &uri));
    for run in runs.iter().chain(&others) {
        cloud.node.sh(run).fails(&["may be a cloud's metadata service"]);
    }
    cloud.node.write("token", "hidden-jwt");
    for url in [literal, &named] {
        let account = cloud.federated(json!({"file": cloud.node.path("token")}));
        let elsewhere = [
            ("credential_source", json!({"url": url})),
            ("token_url", json!(url)),
            ("service_account_impersonation_url", json!(url)),
        ];
        for (key, value) in elsewhere {
            let mut account = account.clone();
            account[key] = value;
            cloud.assert_refused(&mut cloud.google_with(&account), &["may be a cloud's metadata service"]);
        }
    }
    assert!(near.seen().is_empty());
    let lending = Node::start_in(Sandbox::new(), "instance_credentials = true");
    for run in &runs {
        assert_eq!(lending.sh(run).ok(), "data");
    }
}
