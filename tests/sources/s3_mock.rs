//! A scripted server on loopback, for the answers that a real S3 server cannot be made to give.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

pub struct Mock {
    pub endpoint: String,
    seen: Arc<Mutex<Vec<Request>>>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    /// Only its start, if it is long.
    pub body: String,
    headers: Vec<(String, String)>,
}

pub struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: String,
}

impl Mock {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        Self::start_at("127.0.0.1", answer)
    }

    /// `address` must be one of the loopback device's.
    pub fn start_at(address: &str, answer: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind((address, 0)).expect("a free port");
        let endpoint = format!("http://{}", listener.local_addr().expect("an address"));
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(request) = Request::read(&stream) else { continue };
                log.lock().push(request.clone());
                let _ = answer(&request).write(&stream, request.method == "HEAD");
            }
        });
        Self { endpoint, seen }
    }

    pub fn seen(&self) -> Vec<Request> {
        self.seen.lock().clone()
    }
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let lines: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let mut words = lines.first()?.split(' ').map(str::to_owned);
        let headers = lines.iter().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_ascii_lowercase(), value.to_owned())).collect();
        let mut request = Self { method: words.next()?, target: words.next()?, body: String::new(), headers };
        let length = request.header("content-length").parse().unwrap_or(0);
        let mut body = Vec::new();
        reader.take(length).read_to_end(&mut body).ok()?;
        request.body = String::from_utf8_lossy(&body[..body.len().min(4096)]).into_owned();
        Some(request)
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.iter().find(|(found, _)| found == name).map_or("", |(_, value)| value)
    }
}

impl Reply {
    pub fn ok(body: &str) -> Self {
        Self { status: 200, headers: vec![("Content-Length", body.len().to_string())], body: body.to_owned() }
    }

    /// The whole of a small object.
    pub fn object(body: &str) -> Self {
        Self::ok(body).with("ETag", "\"1\"").with("Last-Modified", "Tue, 14 Nov 2023 22:13:20 GMT")
    }

    /// `more` is further XML inside the error.
    pub fn error(status: u16, code: &str, more: &str) -> Self {
        Self::ok(&format!("<?xml version=\"1.0\"?>\n<Error><Code>{code}</Code>{more}</Error>")).status(status)
    }

    /// What `request` asks for of `content`, from a server that takes ranges.
    pub fn range_of(content: &str, request: &Request) -> Self {
        let Some((first, last)) = request.header("range").trim_start_matches("bytes=").split_once('-') else {
            return Self::ok(content).with("Accept-Ranges", "bytes");
        };
        let part = Self::ok(&content[first.parse().unwrap()..=last.parse().unwrap()]).status(206);
        part.with("Content-Range", &format!("bytes {first}-{last}/{}", content.len()))
    }

    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    /// Its body is already in chunks, and no length is stated.
    pub fn chunked(self) -> Self {
        self.without("Content-Length").with("Transfer-Encoding", "chunked")
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(found, _)| *found != name);
        self
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.to_owned()));
        self
    }

    fn write(&self, mut stream: &TcpStream, head: bool) -> std::io::Result<()> {
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let (status, body) = (self.status, if head { "" } else { &self.body });
        let reply = format!("HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}\r\n{body}");
        stream.write_all(reply.as_bytes())
    }
}
