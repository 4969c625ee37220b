//! A real nginx on loopback, running the configuration that is shipped.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Child;

use crate::support::*;

const NGINX: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-servers/nginx");
const SHIPPED: &str = include_str!("../../../integrations/proxy/nginx.conf");
/// In place of the system's `nginx.conf`, whose paths are not ours to write.
const SURROUNDINGS: &str = "daemon off; pid pid; worker_processes 2; events { worker_connections 1000; }
    http { access_log off; client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
           uwsgi_temp_path temp; scgi_temp_path temp; include sidefs.conf; }";

pub struct Proxy {
    address: SocketAddr,
    process: Child,
    sandbox: Sandbox,
}

impl Proxy {
    /// `None`, after saying so, if the test must be skipped.
    pub fn before(origin: &Origin) -> Option<Self> {
        if !Path::new(NGINX).exists() {
            skip("it needs nginx; `scripts/test` installs it");
            return None;
        }
        let (sandbox, address) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
        let settings = [
            ("/var/cache/sidefs-proxy", "cache".to_owned()),
            ("files.example.com:80", origin.url("").replace("http://", "").replace('/', "")),
            ("127.0.0.1:8080", address.to_string()),
        ];
        let edited = settings.iter().fold(SHIPPED.to_owned(), |text, (example, value)| {
            assert_eq!(text.matches(example).count(), 1, "{example}");
            text.replace(example, value)
        });
        sandbox.write("sidefs.conf", edited);
        sandbox.write("nginx.conf", SURROUNDINGS);
        let process = sandbox.sh(&format!("exec '{NGINX}' -p $PWD -c nginx.conf -e error.log")).spawn().unwrap();
        let proxy = Self { address, process, sandbox };
        eventually("nginx listens", || TcpStream::connect(address).is_ok());
        Some(proxy)
    }

    pub fn url(&self, name: &str) -> String {
        format!("http://{}/{name}", self.address)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        signal(self.process.id().into(), rustix::process::Signal::TERM);
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("--- nginx log\n{}", self.sandbox.sh("tail -n 20 error.log").run().stdout);
        }
    }
}
