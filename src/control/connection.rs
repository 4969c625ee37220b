//! One connection's course in the server: it is admitted, its request is read, and the answer is sent.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;

use super::admission::Ticket;
use super::caller::Caller;
use super::protocol::{Envelope, FILTER_PROTOCOL, PROTOCOL};
use super::{Request, Service, acceptors};
use crate::error::{Fault, Result};
use crate::{sys, wire};

/// How long a client may take to send its request, or to receive its answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

fn refuse(connection: &UnixStream, fault: Fault) {
    let _ = wire::send(connection, &Err::<(), _>(fault), &[]);
}

impl Service {
    /// Starts to answer on `listener`, and on the metrics address if the config has one.
    pub fn listen(self: Arc<Self>, listener: UnixListener) -> io::Result<()> {
        self.start_metrics_endpoint();
        acceptors::start(listener, move |connection| {
            let (caller, ticket) = self.admit(&connection).map_err(|fault| refuse(&connection, fault)).ok()?;
            let service = self.clone();
            Some(move || service.serve(&connection, caller, ticket))
        })
    }

    fn admit(&self, connection: &UnixStream) -> Result<(Caller, Ticket)> {
        let caller = Caller::of(connection, &self.service_uids, self.shared)?;
        self.admission.admit(caller.uid).map(|ticket| (caller, ticket))
    }

    fn serve(&self, connection: &UnixStream, mut caller: Caller, mut ticket: Ticket) {
        let _context = self.runtime.enter();
        let _ = connection.set_read_timeout(Some(CLIENT_TIMEOUT));
        let _ = connection.set_write_timeout(Some(CLIENT_TIMEOUT));
        let limit = self.runtime.block_on(ticket.reserve(wire::peek_length(connection)));
        let request = receive(connection, limit, &mut caller);
        let leaving = matches!(request, Ok(Request::Unmount(_)));
        match request.and_then(|request| self.answer(request, &caller, connection)) {
            Ok((value, descriptor)) => {
                let _ = wire::send(connection, &Ok::<_, Fault>(value), descriptor.as_ref().map(AsFd::as_fd).as_slice());
                if leaving {
                    (self.leave)(Some(connection));
                }
            }
            Err(fault) => {
                refuse(connection, fault);
                // A request that failed half way may have released resources that put the cache over its target.
                self.cache.trim();
            }
        }
    }

    /// Runs `work`, unless the client hangs up first.
    pub(super) fn wait<T>(&self, connection: &UnixStream, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(async {
            let hung_up = async { sys::readable(connection.try_clone()?.into()).await };
            tokio::select! {
                biased;
                result = work => result,
                _ = hung_up => Err(Fault::other("The client went away")),
            }
        })
    }
}

/// Reads a request of at most `limit` bytes, and gives `caller` the root directory that came with it.
fn receive(connection: &UnixStream, limit: usize, caller: &mut Caller) -> Result<Request> {
    let (envelope, mut descriptors) = wire::receive_at_most::<Envelope<Box<RawValue>>>(connection, limit)?;
    caller.set_root(descriptors.pop());
    let request = serde_json::from_str(envelope.request.get())
        .ok()
        .filter(|_| (PROTOCOL..=FILTER_PROTOCOL).contains(&envelope.protocol));
    request.ok_or_else(|| {
        Fault::other(format!("The node runs sidefs {}, which does not know this request", env!("CARGO_PKG_VERSION")))
    })
}
