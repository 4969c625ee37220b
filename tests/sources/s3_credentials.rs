//! Each way to sign in to AWS. Every test has loopback as its whole network, and mocks as the services that issue.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crate::cloud_mocks::Cloud;
use crate::hadoop_cluster::Hadoop;
use crate::s3_mock::{Mock, Reply, Request};
use crate::s3_server::{ACCESS_KEY, S3Server, SECRET_KEY};
use crate::support::*;

const CAT: &str = "sidefs run --files s3://bucket/f -- cat f";
const ROLE: &str = "arn:aws:iam::123456789012:role/reader";
const LATER: &str = "2100-01-01T00:00:00Z";
const ALLOWED: &str = "instance_credentials = true";

fn json_keys(id: &str, secret: &str, token: &str, end: &str) -> String {
    format!(
        r#"{{"Version": 1, "AccessKeyId": "{id}", "SecretAccessKey": "{secret}", "Expiration": "{end}",
            "Token": "{token}", "SessionToken": "{token}"}}"#
    )
}

fn metadata_service(keys: String) -> Mock {
    Mock::start(move |request| metadata_reply(request, &keys))
}

fn metadata_reply(request: &Request, keys: &str) -> Reply {
    match &*request.target {
        "/latest/api/token" => Reply::ok("session").with("x-aws-ec2-metadata-token-ttl-seconds", "21600"),
        "/latest/meta-data/iam/security-credentials/" => Reply::ok("role"),
        _ => Reply::ok(keys),
    }
}

fn issue(request: &Request) -> Reply {
    if request.target.starts_with("/federation/credentials") {
        let keys =
            r#""accessKeyId": "id", "secretAccessKey": "s", "sessionToken": "hidden-sso", "expiration": 4102444800000"#;
        return match request.header("x-amz-sso_bearer_token") {
            "hidden-good" => Reply::ok(&format!(r#"{{"roleCredentials": {{{keys}}}}}"#)),
            _ => Reply::error(401, "UnauthorizedException", "<Message>hidden</Message>"),
        };
    }
    if request.body.contains("forbidden") {
        return Reply::error(403, "AccessDenied", "<Message>hidden</Message>");
    }
    let action = request.body.split(['=', '&']).nth(1).unwrap();
    Reply::ok(&format!(
        "<{action}Response><{action}Result><Credentials><AccessKeyId>assumed</AccessKeyId><Expiration>{LATER}</Expiration>\
         <SecretAccessKey>s</SecretAccessKey><SessionToken>hidden-{action}</SessionToken></Credentials></{action}Result>\
         </{action}Response>"
    ))
}

/// Lets the sandbox ask for the machine's role, at `metadata`.
fn sandbox_with(store: &str, metadata: &Mock) -> Sandbox {
    let mut sandbox = Sandbox::new();
    let variables = [
        ("AWS_ENDPOINT_URL_S3", store),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.endpoint),
        ("AWS_EC2_METADATA_DISABLED", "false"),
    ];
    sandbox.environment.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
    sandbox
}

impl Cloud {
    fn of_aws(config: &str) -> Option<Self> {
        Self::of_aws_with(config, issue)
    }

    /// With a store that takes only tokens that begin with `hidden`. `issue` answers for STS and for single sign-on.
    fn of_aws_with(config: &str, issue: impl Fn(&Request) -> Reply + Send + 'static) -> Option<Self> {
        private_network().then_some(())?;
        let store = Mock::start(|request| match request.header("x-amz-security-token") {
            token if token.starts_with("hidden") || request.target.ends_with("/open") => Reply::object("data"),
            _ => Reply::error(403, "AccessDenied", ""),
        });
        let issuer = Mock::start(issue);
        let metadata = metadata_service(json_keys("machine", "s", "hidden-machine", LATER));
        let mut sandbox = sandbox_with(&store.endpoint, &metadata);
        sandbox.environment.push(("AWS_ENDPOINT_URL".into(), issuer.endpoint.clone()));
        Some(Self { node: Node::start_in(sandbox, config), store, metadata, issuer })
    }

    fn with_profile(&self, settings: &str) -> Command {
        let base = "[profile base]\n  aws_access_key_id = base-id\n  aws_secret_access_key = hidden\n";
        self.node.write(".aws/config", format!("{base}[default]\ns3 =\n  addressing_style = path\n{settings}\n"));
        self.node.sh(CAT)
    }
}

#[test]
fn a_role_is_assumed_from_a_profile_or_from_hadoops_properties() {
    let Some(cloud) = Cloud::of_aws("") else { return };
    let mut run = cloud.with_profile(&format!("role_arn = {ROLE}\nsource_profile = base\nexternal_id = outer"));
    assert_eq!(cloud.token_of(&mut run), "hidden-AssumeRole");
    let [asked] = &cloud.issuer.seen()[..] else { panic!("{:?}", cloud.issuer.seen()) };
    assert!(asked.header("authorization").contains("=base-id/") && asked.body.contains("ExternalId=outer"));

    let mut run = cloud.with_profile("role_arn = arn:aws:iam::123456789012:role/forbidden\nsource_profile = base");
    cloud.assert_refused(&mut run, &["role/forbidden` in the AWS profile `default`", "403, AccessDenied"]);
    assert_eq!(cloud.node.sh("sidefs run --files s3://bucket/open -- cat open").ok(), "data");
    let mut run = cloud.with_profile(&format!("role_arn = {ROLE}\nsource_profile = base\nmfa_serial = 1"));
    cloud.assert_refused(&mut run, &["`mfa_serial`, which is not supported"]);

    let options = format!(
        "run -D fs.s3a.aws.credentials.provider=org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider \
         -D fs.s3a.assumed.role.arn={ROLE} -D fs.s3a.assumed.role.session.name=job \
         -D fs.s3n.awsAccessKeyId=old-id -D fs.s3n.awsSecretAccessKey=s"
    );
    assert_eq!(cloud.token_of(&mut cloud.node.sh(&CAT.replace("run", &options))), "hidden-AssumeRole");
    let asked = cloud.issuer.seen().pop().unwrap();
    assert!(asked.header("authorization").contains("=old-id/") && asked.body.contains("RoleSessionName=job"));
    assert!(cloud.metadata.seen().is_empty());
}

#[test]
fn a_web_identity_is_exchanged_and_an_outage_is_no_refusal() {
    let failures = Arc::new(AtomicU32::new(0));
    let left = failures.clone();
    let issuer = move |request: &Request| match left.load(SeqCst) {
        0 => issue(request),
        _ => {
            left.fetch_sub(1, SeqCst);
            Reply::error(503, "Busy", "")
        }
    };
    let Some(cloud) = Cloud::of_aws_with("", issuer) else { return };
    let mut run = cloud.node.sh(CAT);
    run.envs([("AWS_ROLE_ARN", ROLE), ("AWS_WEB_IDENTITY_TOKEN_FILE", "token")]);
    cloud.assert_refused(&mut run, &[ROLE, "AWS_WEB_IDENTITY_TOKEN_FILE", "No such file"]);
    cloud.node.write("token", "hidden-jwt");
    failures.store(u32::MAX, SeqCst);
    cloud.assert_refused(&mut run, &["it failed (HTTP 503"]);
    failures.store(2, SeqCst);
    assert_eq!(cloud.token_of(&mut run), "hidden-AssumeRoleWithWebIdentity");
    assert!(cloud.issuer.seen().pop().unwrap().body.contains("WebIdentityToken=hidden-jwt"));
}

#[test]
fn a_pod_has_aws_sent_only_its_own_files() {
    let Some(cloud) = Cloud::of_aws("") else { return };
    cloud.assert_confined(|path| {
        let mut run = cloud.node.sh(CAT);
        run.envs([("AWS_ROLE_ARN", ROLE), ("AWS_WEB_IDENTITY_TOKEN_FILE", path)]);
        run
    });
    let Some(cloud) = Cloud::of_aws("") else { return };
    cloud.assert_confined(|path| cloud.with_profile(&format!("role_arn = {ROLE}\nweb_identity_token_file = {path}")));
    let run = cloud.with_profile("sso_account_id = 1\nsso_role_name = Reader\nsso_region = a\nsso_start_url = b");
    cloud.assert_refused(&mut cloud.in_pod("", &run), &["single sign-on is not used"]);

    let keys = json_keys("id", "s", "hidden-container", LATER);
    let Some(cloud) = Cloud::of_aws_with(ALLOWED, move |_| Reply::ok(&keys)) else { return };
    cloud.assert_confined(|path| {
        let mut run = cloud.node.sh(CAT);
        run.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &cloud.issuer.endpoint);
        run.env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", path);
        run
    });
}

#[test]
fn single_sign_on_uses_the_token_that_the_aws_cli_left() {
    let Some(cloud) = Cloud::of_aws("") else { return };
    let mut run = cloud.with_profile(
        "sso_session = work\nsso_account_id = 123456789012\nsso_role_name = Reader\n\
         [sso-session work]\nsso_region = eu-west-1\nsso_start_url = http://127.0.0.1/start",
    );
    let sign_in = |token: &str| {
        let name = &cloud.node.sh("printf work | sha1sum").ok()[..40];
        cloud.node.write(
            &format!(".aws/sso/cache/{name}.json"),
            format!(r#"{{"accessToken": "{token}", "expiresAt": "{LATER}"}}"#),
        );
    };
    cloud.assert_refused(&mut run, &["single sign-on role `Reader`", "aws sso login --profile default"]);
    sign_in("hidden-revoked");
    cloud.assert_refused(&mut run, &["HTTP 401", "aws sso login"]);
    sign_in("hidden-good");
    assert_eq!(cloud.token_of(&mut run), "hidden-sso");
    assert_eq!(cloud.node.resources()[0]["visibility"], "private");
}

#[test]
fn a_credential_process_runs_as_its_user_from_their_path() {
    let Some(cloud) = Cloud::of_aws("") else { return };
    let alice = |script: &str| cloud.node.sh_as(User::ALICE, &format!("PATH=$PATH:$HOME/tools; {script}"));
    let install = |script: &str| {
        alice(
            "mkdir -p tools .aws; printf '[default]\\ncredential_process = vend' > .aws/config
            printf '#!/bin/sh\\n%s' \"$0\" > tools/vend; chmod +x tools/vend",
        )
        .arg(script)
        .ok()
    };
    for broken in ["echo hidden; echo hidden >&2; exit 3", "echo '{\"Version\": hidden}'"] {
        install(broken);
        cloud.assert_refused(&mut alice(CAT), &["`credential_process` in the AWS profile `default`"]);
    }
    install(&format!("id -un >> $HOME/ran; echo '{}'", json_keys("id", "s", "hidden-process", LATER)));
    assert_eq!(cloud.token_of(&mut alice(CAT)), "hidden-process");
    assert_eq!(alice("cat ran").ok(), User::ALICE.0);
}

#[test]
fn a_role_is_assumed_with_what_a_credential_process_prints() {
    let Some(cloud) = Cloud::of_aws("") else { return };
    cloud.node.write("keys", json_keys("vended", "s", "hidden-process", LATER));
    let program = "[profile vendor]\ncredential_process = cat $HOME/keys";
    let mut run = cloud.with_profile(&format!("role_arn = {ROLE}\nsource_profile = vendor\n{program}"));
    assert_eq!(cloud.token_of(&mut run), "hidden-AssumeRole");
    let asked = cloud.issuer.seen().pop().unwrap();
    assert!(asked.header("authorization").contains("=vended/"));
    assert_eq!(asked.header("x-amz-security-token"), "hidden-process");
}

#[test]
fn a_commands_credential_process_has_neither_its_input_nor_its_directory() {
    let Some(cloud) = Cloud::of_aws("") else { return };
    cloud.with_profile("credential_process = cat; pwd > $HOME/ran");
    let outcome = cloud.node.sh("echo input | { sidefs run --output s3://bucket/out -- true || true; cat; }").run();
    assert_eq!((&*outcome.stdout, &*cloud.node.sh("cat ran").ok()), ("input\n", "/"));
}

#[test]
fn credentials_are_renewed_while_a_task_runs() {
    if !private_network() {
        return;
    }
    let oldest = Arc::new(AtomicU32::new(1));
    let limit = oldest.clone();
    let store = Mock::start(move |request| match request.header("x-amz-security-token").parse::<u32>() {
        Ok(number) if number >= limit.load(SeqCst) => Reply::object("data"),
        _ => Reply::error(400, "ExpiredToken", ""),
    });
    let node = Node::start_in(sandbox_with(&store.endpoint, &store), "");
    node.write(".aws/config", "[default]\ncredential_process = cat $HOME/keys");
    let vend = |number: u32, end: &str| node.write("keys", json_keys("id", "s", &number.to_string(), end));
    vend(1, "2001-01-01T00:00:00Z");
    let work = node.create("--fetch demand --visibility private --files s3://bucket/a,s3://bucket/b");
    // These have reached their stated end, so they are renewed before the store has to say so.
    vend(2, LATER);
    let before = store.seen().len();
    assert_eq!(fs::read(work.join("a")).unwrap(), b"data");
    assert!(store.seen()[before..].iter().all(|request| request.header("x-amz-security-token") == "2"));
    // These are revoked early.
    vend(3, LATER);
    oldest.store(3, SeqCst);
    assert_eq!(fs::read(work.join("b")).unwrap(), b"data");
}

/// Each way to the role of the machine or of a container, as a command that reads an object with it.
fn ways_to_a_role(cloud: &Cloud, test: impl Fn(&mut Command)) {
    let container = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{}/pod", cloud.metadata.endpoint)),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "hidden-pod".to_owned()),
    ];
    test(&mut cloud.node.sh(CAT));
    test(cloud.node.sh(CAT).envs(container.clone()));
    let assumed = format!(
        "run -D fs.s3a.aws.credentials.provider=AssumedRoleCredentialProvider -D fs.s3a.assumed.role.arn={ROLE}"
    );
    test(&mut cloud.node.sh(&CAT.replace("run", &assumed)));
    for source in ["Ec2InstanceMetadata", "ec2instancemetadata", "EcsContainer"] {
        test(cloud.with_profile(&format!("role_arn = {ROLE}\ncredential_source = {source}")).envs(container.clone()));
    }
}

#[test]
fn a_shared_node_lends_its_role_to_nobody_by_default() {
    let Some(cloud) = Cloud::of_aws("") else { return };
    ways_to_a_role(&cloud, |run| cloud.assert_refused(run, &["`instance_credentials` is off"]));
    assert!(cloud.metadata.seen().is_empty() && cloud.issuer.seen().is_empty());
}

/// The HDFS library follows a redirect to any address, so a mock on loopback stands for the metadata service.
#[test]
fn a_kms_that_redirects_to_the_machines_role_gets_none_of_it_shown() {
    let Some(hadoop) = private_network().then(Hadoop::own).flatten() else { return };
    hadoop.make_zone("/zone");
    hadoop.write("create", "/zone/f", "text");
    let metadata = metadata_service(json_keys("hidden", "hidden", "hidden", LATER));
    let role = format!("{}/latest/meta-data/iam/security-credentials/role", metadata.endpoint);
    // A 401 makes the library ask for a delegation token.
    let kms = Mock::start(move |request| match &*request.method {
        "POST" => Reply::error(401, "", ""),
        _ => Reply::ok("").status(302).with("Location", &role),
    });
    let run = format!(
        "sidefs run -D dfs.client.ignore.namenode.default.kms.uri=true -D hadoop.security.key.provider.path={}/kms \
         --files hdfs://mini/zone/f -- true",
        kms.endpoint.replace("http://", "kms://http@")
    );
    let outcome = hadoop.node("").sh(&run).exits(125).says(&["encryption zone", "KMS"]);
    assert!(!metadata.seen().is_empty() && !outcome.stderr.contains("hidden"), "{outcome:#?}");
}

#[test]
fn a_shared_node_lends_its_role_where_its_administrator_says_so() {
    let Some(cloud) = Cloud::of_aws(ALLOWED) else { return };
    cloud.assert_refused(cloud.node.sh(CAT).env("AWS_EC2_METADATA_DISABLED", "true"), &["AWS_EC2_METADATA_DISABLED"]);
    assert!(cloud.metadata.seen().is_empty());
    // The store is also the proxy here, and must never be asked for the role.
    assert_eq!(cloud.token_of(cloud.node.sh(CAT).env("http_proxy", &cloud.store.endpoint)), "hidden-machine");
    assert_eq!(cloud.metadata.seen().len(), 3);
    ways_to_a_role(&cloud, |run| drop(cloud.token_of(run)));
    assert!(cloud.metadata.seen().iter().any(|it| it.target == "/pod" && it.header("authorization") == "hidden-pod"));
    assert!(cloud.node.resources().iter().all(|resource| resource["visibility"] == "private"));
}

#[test]
fn a_personal_node_reads_and_writes_with_the_machines_role_unless_its_config_forbids_that() {
    let Some(server) = private_network().then(S3Server::own).flatten() else { return };
    server.public().put("open", "anyone's");
    let metadata = metadata_service(json_keys(ACCESS_KEY, SECRET_KEY, "", LATER));
    let run = |config, script: &str| on_personal_node_with(config, &sandbox_with(&server.endpoint, &metadata), script);
    let both =
        "sidefs run --output s3://private/role -- sh -c 'echo 1 > f'; sidefs run --files s3://private/role/f -- cat f";
    run("instance_credentials = false", both).says(&["`instance_credentials` is off"]);
    assert!(metadata.seen().is_empty());
    assert_eq!(run("", both).stdout, "1\n");
    assert_eq!(server.private().get("role/f"), b"1\n");

    let no_role = Mock::start(|_| Reply::error(404, "", ""));
    let script = format!(
        "export AWS_EC2_METADATA_SERVICE_ENDPOINT={}; sidefs run --files s3://public/open -- cat open; {both}",
        no_role.endpoint
    );
    let outcome = run("", &script).says(&["no credentials were found", "gave none", "404"]);
    assert_eq!(outcome.stdout, "anyone's", "{outcome:#?}");
}

/// Runs `script` with a personal node that has no settings but a short life.
fn on_personal_node(sandbox: &Sandbox, script: &str) -> Outcome {
    on_personal_node_with("", sandbox, script)
}

fn on_personal_node_with(config: &str, sandbox: &Sandbox, script: &str) -> Outcome {
    sandbox.write("own.toml", format!("idle_exit = '1s'\n{config}"));
    let outcome = sandbox.sh(script).envs([("SIDEFS_CONFIG", "own.toml"), ("SIDEFS_CACHE_DIR", "cache")]).run();
    eventually("the node leaves", || sandbox.sh("flock -n cache/v1/lock true").run().code == 0);
    outcome
}

#[test]
fn a_public_object_is_read_while_the_metadata_service_is_silent() {
    if !private_network() {
        return;
    }
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let given_up = Arc::new(AtomicU32::new(0));
    let count = given_up.clone();
    std::thread::spawn(move || {
        for mut stream in silent.incoming().flatten() {
            let _ = std::io::copy(&mut stream, &mut std::io::sink());
            count.fetch_add(1, SeqCst);
        }
    });
    // The object tells how many lookups had been given up when it was first asked for.
    let content = std::sync::OnceLock::new();
    let store = Mock::start(move |_| Reply::object(content.get_or_init(|| given_up.load(SeqCst).to_string())));
    let script = format!("AWS_EC2_METADATA_SERVICE_ENDPOINT=http://{address} {CAT}");
    assert_eq!(on_personal_node(&sandbox_with(&store.endpoint, &store), &script).stdout, "0");
}

#[test]
fn a_public_object_is_read_from_a_store_that_refuses_the_machines_role() {
    if !private_network() {
        return;
    }
    let metadata = metadata_service(json_keys("key", "secret", "role", LATER));
    let store = Mock::start(|request| match request.header("authorization") {
        "" if request.target.ends_with("/f") => Reply::object("anyone's"),
        _ => Reply::error(403, "AccessDenied", ""),
    });
    // The first refusal has the role looked up.
    let script = format!("! sidefs run --files s3://bucket/closed -- true; {CAT}");
    let outcome = on_personal_node(&sandbox_with(&store.endpoint, &metadata), &script);
    assert_eq!((outcome.code, &*outcome.stdout), (0, "anyone's"), "{outcome:#?}");
}

/// The objects `a` and `b` in a container, on a node that signs with the machine's role. Its tokens are numbered from 1.
/// The store serves anyone until the container is made, and answers with `later` from then on.
fn declared_with_a_role(later: impl Fn(&Request) -> Reply + Send + 'static) -> (Node, PathBuf) {
    let (issued, is_later) = (AtomicU32::new(0), Arc::new(AtomicBool::new(false)));
    let metadata = Mock::start(move |request| {
        let number = issued.fetch_add(request.target.ends_with("/role").into(), SeqCst) + 1;
        metadata_reply(request, &json_keys("machine", "s", &number.to_string(), LATER))
    });
    let switch = is_later.clone();
    let store = Mock::start(move |request| if switch.load(SeqCst) { later(request) } else { Reply::object("data") });
    let node = Node::start_in(sandbox_with(&store.endpoint, &metadata), ALLOWED);
    let create = || node.create("--fetch demand --visibility private --files s3://bucket/a,s3://bucket/b");
    let mut work = PathBuf::new();
    eventually("the role is in use", || {
        work = create();
        store.seen().iter().any(|request| request.header("x-amz-security-token") == "1")
    });
    is_later.store(true, SeqCst);
    (node, work)
}

#[test]
fn a_public_object_that_is_deleted_or_cut_is_stale_though_the_store_refuses_the_machines_role() {
    if !private_network() {
        return;
    }
    let (node, work) = declared_with_a_role(|request| match request.header("authorization") {
        "" if request.target.ends_with("/a") => Reply::error(404, "NoSuchKey", ""),
        "" => Reply::error(416, "InvalidRange", ""),
        _ => Reply::error(403, "AccessDenied", ""),
    });
    assert_eq!(["a", "b"].map(|name| errno(fs::read(work.join(name)))), [libc::ESTALE; 2]);
    let why = node.sh(&format!("sidefs why {}/a", work.display())).ok();
    assert!(why.contains("refused access with"), "{why}");
    // Nothing shows that an object which was never read is gone.
    node.sh("sidefs run --files s3://bucket/private/a -- true").fails(&["refused access with", "machine's role"]);
}

#[test]
fn a_refused_role_is_renewed_whatever_the_store_tells_a_stranger() {
    if !private_network() {
        return;
    }
    for status in [400, 403, 404] {
        let (_node, work) = declared_with_a_role(move |request| match request.header("x-amz-security-token") {
            "" => Reply::error(status, "", ""),
            "1" => Reply::error(400, "ExpiredToken", ""),
            _ => Reply::object("data"),
        });
        assert_eq!(fs::read(work.join("a")).ok(), Some(b"data".into()), "{status}");
    }
}

#[test]
fn refusals_share_one_search_for_a_role_that_is_not_there() {
    if !private_network() {
        return;
    }
    let [store, metadata] = [403, 404].map(|status| Mock::start(move |_| Reply::error(status, "", "")));
    on_personal_node(&sandbox_with(&store.endpoint, &metadata), CAT).says(&["no credentials were found"]);
    assert_eq!(metadata.seen().len(), 1);
}

#[test]
fn an_outage_of_the_metadata_service_passes_where_a_role_is_to_be_expected() {
    if !private_network() {
        return;
    }
    // The store shows the object to anyone, but gives its bytes only to the role. The metadata service breaks off each
    // answer until the store has refused three requests.
    let servers = |opens_head: bool| {
        let refusals = Arc::new(AtomicU32::new(0));
        let count = refusals.clone();
        let store = Mock::start(move |request| {
            if request.header("x-amz-security-token") == "role" || opens_head && request.method == "HEAD" {
                return Reply::object("data");
            }
            count.fetch_add(1, SeqCst);
            Reply::error(403, "AccessDenied", "")
        });
        let keys = json_keys("machine", "s", "role", LATER);
        let metadata = Mock::start(move |request| match refusals.load(SeqCst) {
            ..3 => Reply::ok("").status(0),
            _ => metadata_reply(request, &keys),
        });
        sandbox_with(&store.endpoint, &metadata)
    };
    assert_eq!(Node::start_in(servers(false), &format!("{ALLOWED}\nretry_for = '1m'")).sh(CAT).ok(), "data");
    assert_eq!(on_personal_node(&servers(true), &CAT.replace("run", "run --fetch demand")).stdout, "data");
    on_personal_node(&servers(false), CAT).says(&["no credentials were found"]);
}
