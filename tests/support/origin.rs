//! A loopback HTTP server that counts what it sends, can shape its link, and misbehaves on request.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

const SLICE_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy)]
pub struct Link {
    pub first_byte: Duration,
    /// In bytes a second.
    pub per_connection: f64,
    pub total: f64,
}

impl Link {
    /// An object store in the same region.
    pub const STORE: Self = Self { first_byte: Duration::from_millis(20), per_connection: 80e6, total: 250e6 };
    /// An object store as a large machine sees it, where only many connections fill the link.
    pub const WIDE: Self = Self { first_byte: Duration::from_millis(30), per_connection: 20e6, total: 600e6 };
    /// A server in the same data centre.
    pub const NEAR: Self = Self { first_byte: Duration::from_millis(5), per_connection: 40e6, total: 400e6 };
}

#[derive(Clone, Copy, Default)]
pub struct Quirks {
    pub ignores_ranges: bool,
    /// Says `Accept-Ranges: bytes` even if it ignores them.
    pub claims_ranges: bool,
    pub no_validators: bool,
    pub no_etag: bool,
    pub weak_etag: bool,
    pub no_time: bool,
    /// States the present as each file's time.
    pub clock: bool,
    /// No two answers have the same ETag.
    pub made_up_etag: bool,
    pub refuses_head: bool,
    pub no_length: bool,
    /// Answers `/` with a page of links, which rclone needs.
    pub lists_files: bool,
    pub link: Option<Link>,
    /// Answers 503 while it is busy with so many other requests.
    pub max_requests: Option<u64>,
    /// A further header of each file, as a whole line.
    pub header: Option<&'static str>,
}

pub struct Request {
    pub is_get: bool,
    /// With the query, as it was sent.
    pub target: String,
    /// By lower-case name.
    pub headers: HashMap<String, String>,
}

pub enum Trouble {
    Status(u16),
    /// 429, with a `Retry-After` of so many seconds.
    Throttle(u32),
    HangUp,
    Redirect(String),
    /// A whole response, as it is to be sent.
    Raw(Vec<u8>),
    /// Sends the headers, then nothing.
    Stall,
    CutAfter(u64),
    /// One byte at a time, with this pause.
    Trickle(Duration),
    /// Runs after half of the body has been sent.
    Halfway(Box<dyn FnOnce() + Send>),
}

type Interceptor = Arc<dyn Fn(&Request) -> Option<Trouble> + Send + Sync>;

struct Shared {
    root: PathBuf,
    quirks: Quirks,
    interceptor: Mutex<Option<Interceptor>>,
    requests: AtomicU64,
    /// The requests that count towards `max_requests` now.
    busy: AtomicU64,
    bytes: AtomicU64,
    /// When the shared link is next idle.
    link_free: Mutex<Instant>,
    stopped: AtomicBool,
}

/// Keeps some responses waiting in mid-body until it is dropped.
pub struct Halt(Arc<Mutex<Option<HashSet<String>>>>);

impl Halt {
    /// How many files have a response that waits.
    pub fn files(&self) -> usize {
        self.0.lock().as_ref().map_or(0, HashSet::len)
    }
}

impl Drop for Halt {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

pub struct Origin {
    address: SocketAddr,
    shared: Arc<Shared>,
    versions: AtomicU64,
    _directory: Option<tempfile::TempDir>,
}

impl Origin {
    pub fn start() -> Self {
        Self::with(Quirks::default())
    }

    pub fn with(quirks: Quirks) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut origin = Self::serving(directory.path(), quirks);
        origin._directory = Some(directory);
        origin
    }

    pub fn serving(root: &Path, quirks: Quirks) -> Self {
        Self::listening(TcpListener::bind("127.0.0.1:0").unwrap(), root, quirks)
    }

    pub fn listening(listener: TcpListener, root: &Path, quirks: Quirks) -> Self {
        let (interceptor, requests, busy, bytes, stopped) = Default::default();
        let link_free = Mutex::new(Instant::now());
        let shared =
            Arc::new(Shared { root: root.to_owned(), quirks, interceptor, requests, busy, bytes, link_free, stopped });
        let origin = Self {
            address: listener.local_addr().unwrap(),
            shared: shared.clone(),
            versions: 0.into(),
            _directory: None,
        };
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten().take_while(|_| !shared.stopped.load(SeqCst)) {
                let shared = shared.clone();
                std::thread::spawn(move || shared.serve(&connection));
            }
        });
        origin
    }

    pub fn url(&self, name: &str) -> String {
        format!("http://{}/{name}", self.address)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.shared.root.join(name)
    }

    /// Writes the file in place, with a time long past that differs for each version. Returns its URL.
    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let mut file = File::create(self.path(name)).unwrap();
        file.write_all(content.as_ref()).unwrap();
        let seconds = 1_700_000_000 + self.versions.fetch_add(1, SeqCst);
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        self.url(name)
    }

    /// The requests and the bytes that `work` causes.
    pub fn traffic(&self, work: impl FnOnce()) -> (u64, u64) {
        let (requests, bytes) = (self.requests(), self.bytes_sent());
        work();
        (self.requests() - requests, self.bytes_sent() - bytes)
    }

    pub fn intercept(&self, interceptor: impl Fn(&Request) -> Option<Trouble> + Send + Sync + 'static) {
        *self.shared.interceptor.lock() = Some(Arc::new(interceptor));
    }

    /// Sends only half of each body of the files whose names contain `word`, until the result is dropped.
    pub fn halt_halfway(&self, word: &'static str) -> Halt {
        let halt = Halt(Arc::new(Mutex::new(Some(HashSet::new()))));
        let waiting = halt.0.clone();
        self.intercept(move |request| {
            let (waiting, target) = (waiting.clone(), request.target.clone());
            let wait = move || {
                while waiting.lock().as_mut().map(|files| files.insert(target.clone())).is_some() {
                    std::thread::sleep(Duration::from_millis(20));
                }
            };
            request.target.contains(word).then(|| Trouble::Halfway(Box::new(wait)))
        });
        halt
    }

    pub fn behave(&self) {
        *self.shared.interceptor.lock() = None;
    }

    pub fn requests(&self) -> u64 {
        self.shared.requests.load(SeqCst)
    }

    /// Of bodies.
    pub fn bytes_sent(&self) -> u64 {
        self.shared.bytes.load(SeqCst)
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn read_request(reader: &mut impl BufRead) -> Option<Request> {
    let mut lines = reader.lines().map_while(Result::ok);
    let first = lines.next()?;
    let header =
        |line: String| line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_owned()));
    Some(Request {
        is_get: first.starts_with("GET"),
        target: first.split(' ').nth(1)?.to_owned(),
        headers: lines.map_while(header).collect(),
    })
}

fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    Some(match (first.parse::<u64>(), last.parse::<u64>()) {
        (Ok(first), last) => first..last.map_or(size, |last| size.min(last + 1)),
        (_, suffix) => size.saturating_sub(suffix.ok()?)..size,
    })
}

impl Shared {
    fn serve(&self, connection: &TcpStream) {
        let _ = connection.set_nodelay(true);
        let mut reader = BufReader::new(connection);
        while let Some(request) = read_request(&mut reader) {
            self.requests.fetch_add(1, SeqCst);
            let admit = |busy: u64| self.quirks.max_requests.is_none_or(|most| busy < most).then_some(busy + 1);
            if self.busy.try_update(SeqCst, SeqCst, admit).is_err() {
                let _ = reader.get_mut().write_all(b"HTTP/1.1 503 X\r\nContent-Length: 0\r\n\r\n");
                continue;
            }
            self.quirks.link.iter().for_each(|link| std::thread::sleep(link.first_byte));
            // A client may send its next request as soon as it has the answer, which must find the place free.
            let counts_body = request.is_get;
            self.busy.fetch_sub(u64::from(!counts_body), SeqCst);
            let goes_on = !self.stopped.load(SeqCst) && self.respond(&request, connection).unwrap_or(false);
            self.busy.fetch_sub(u64::from(counts_body), SeqCst);
            if !goes_on {
                return;
            }
        }
    }

    /// Whether the connection can be used again.
    fn respond(&self, request: &Request, mut connection: &TcpStream) -> io::Result<bool> {
        if self.quirks.lists_files && request.is_get && request.target == "/" {
            let names = self.root.read_dir()?.flatten().map(|entry| entry.file_name());
            let page: String = names.map(|name| format!("<a href='{}'></a>", name.display())).collect();
            let headers = format!("Content-Type: text/html\r\nContent-Length: {}", page.len());
            return connection
                .write_all(format!("HTTP/1.1 200 X\r\n{headers}\r\n\r\n{page}").as_bytes())
                .map(|()| true);
        }
        let mut empty = |status: u16, extra: &str| {
            connection
                .write_all(format!("HTTP/1.1 {status} X\r\n{extra}Content-Length: 0\r\n\r\n").as_bytes())
                .map(|()| true)
        };
        let (quirks, interceptor) = (self.quirks, self.interceptor.lock().clone());
        let trouble = match interceptor.and_then(|interceptor| interceptor(request)) {
            Some(Trouble::Status(status)) => return empty(status, ""),
            Some(Trouble::Throttle(seconds)) => return empty(429, &format!("Retry-After: {seconds}\r\n")),
            Some(Trouble::Raw(response)) => return connection.write_all(&response).map(|()| true),
            Some(Trouble::HangUp) => return Ok(false),
            Some(Trouble::Redirect(location)) => return empty(307, &format!("Location: {location}\r\n")),
            _ if quirks.refuses_head && !request.is_get => return empty(403, ""),
            trouble => trouble,
        };
        // As a proxy, it is sent whole URLs.
        let url = url::Url::parse("http://origin").unwrap().join(&request.target).unwrap();
        let name = percent_encoding::percent_decode_str(&url.path()[1..]).decode_utf8_lossy();
        let Some(file) = File::open(self.root.join(&*name)).ok().filter(|file| file.metadata().unwrap().is_file())
        else {
            return empty(404, "");
        };
        let (metadata, mut headers) = (file.metadata()?, String::new());
        let size = metadata.len();
        let asked =
            request.headers.get("range").filter(|_| !quirks.ignores_ranges).and_then(|range| parse_range(range, size));
        if asked.as_ref().is_some_and(Range::is_empty) {
            return empty(416, &format!("Content-Range: bytes */{size}\r\n"));
        }
        let range = asked.clone().unwrap_or(0..size);
        if asked.is_some() {
            headers += &format!("Content-Range: bytes {}-{}/{size}\r\n", range.start, range.end - 1);
        }
        if !quirks.ignores_ranges || quirks.claims_ranges {
            headers += "Accept-Ranges: bytes\r\n";
        }
        if let Some(header) = quirks.header {
            headers += &format!("{header}\r\n");
        }
        if quirks.clock {
            headers += &format!("Date: {0}\r\nLast-Modified: {0}\r\n", httpdate::fmt_http_date(SystemTime::now()));
        } else if !quirks.no_validators && !quirks.no_time {
            headers += &format!("Last-Modified: {}\r\n", httpdate::fmt_http_date(metadata.modified()?));
        }
        if quirks.made_up_etag {
            headers += &format!("ETag: \"{:x}\"\r\n", fastrand::u128(..));
        } else if !quirks.no_validators && !quirks.no_etag {
            let weak = if quirks.weak_etag { "W/" } else { "" };
            headers += &format!("ETag: {weak}\"{}-{}-{size}\"\r\n", metadata.mtime(), metadata.mtime_nsec());
        }
        headers += &if quirks.no_length {
            "Connection: close\r\n".into()
        } else {
            format!("Content-Length: {}\r\n", range.end - range.start)
        };
        let status = if asked.is_some() { 206 } else { 200 };
        connection.write_all(format!("HTTP/1.1 {status} X\r\n{headers}\r\n").as_bytes())?;
        Ok((!request.is_get || self.send_body(connection, &file, range, trouble)?) && !quirks.no_length)
    }

    fn send_body(
        &self,
        connection: &TcpStream,
        file: &File,
        range: Range<u64>,
        trouble: Option<Trouble>,
    ) -> io::Result<bool> {
        let send = |range| self.send(connection, file, range);
        match trouble {
            Some(Trouble::Stall) => return connection.peek(&mut [0]).map(|_| false),
            Some(Trouble::CutAfter(bytes)) => {
                return send(range.start..range.end.min(range.start + bytes)).map(|()| false);
            }
            Some(Trouble::Trickle(pause)) => {
                for offset in range {
                    std::thread::sleep(pause);
                    send(offset..offset + 1)?;
                }
            }
            Some(Trouble::Halfway(action)) => {
                let middle = range.start.midpoint(range.end);
                send(range.start..middle)?;
                action();
                send(middle..range.end)?;
            }
            _ => send(range)?,
        }
        Ok(true)
    }

    /// Each slice leaves once both its connection and the shared link would have carried it.
    fn send(&self, connection: &TcpStream, file: &File, range: Range<u64>) -> io::Result<()> {
        let (started, mut offset) = (Instant::now(), range.start);
        while offset < range.end {
            let end = range.end.min(offset + SLICE_BYTES);
            if let Some(link) = self.quirks.link {
                let own = started + Duration::from_secs_f64((end - range.start) as f64 / link.per_connection);
                let shared = {
                    // A sleeping thread wakes late, which must not be counted as time the link stood idle.
                    let (mut free, now) = (self.link_free.lock(), Instant::now() - Duration::from_millis(2));
                    *free = now.max(*free) + Duration::from_secs_f64((end - offset) as f64 / link.total);
                    *free
                };
                std::thread::sleep(own.max(shared).saturating_duration_since(Instant::now()));
            }
            // Counted first, so that a client never has more than the count shows.
            self.bytes.fetch_add(end - offset, SeqCst);
            while offset < end {
                let count = (end - offset) as usize;
                if rustix::fs::sendfile(connection, file, Some(&mut offset), count)? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        }
        Ok(())
    }
}
