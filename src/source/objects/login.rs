//! Whose credentials sign a request, and their renewal.
//!
//! A user who has none, or cannot get any just now, sends unsigned requests, so a public object stays readable. Why
//! there were none is told only if the store refuses.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderValue, header};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::azure::{AzureAuthorizer, AzureCredential};
use object_store::client::HttpRequest;
use parking_lot::Mutex;

use super::{Issuer, library_fault};
use crate::error::{Cause, Fault, Outlook, Result};
use crate::source::programs::TIME_LIMIT;
use crate::text;

/// Credentials are renewed this long before their end, or when half of their life is over if that is later.
const RENEW_BEFORE: Duration = Duration::from_mins(5);
/// How long it is believed that there are no credentials, unless a store refuses.
const ABSENCE_LASTS: Duration = Duration::from_mins(1);
/// The least time between two renewals that are unlikely to change anything.
const RENEWAL_PAUSE: Duration = Duration::from_secs(10);
const MAX_REMEMBERED_LOGINS: usize = 256;

/// Not `Debug`, so that it cannot reach a log.
#[derive(PartialEq)]
pub enum Secret {
    Aws(AwsCredential),
    Azure(AzureCredential),
    Bearer(String),
}

impl Secret {
    /// `scope` is the region or the account that a signature names.
    pub fn sign(&self, request: &mut HttpRequest, scope: &str) -> Result<()> {
        match self {
            Self::Aws(keys) => {
                AwsAuthorizer::new(keys, "s3", scope).try_authorize(request, None).map_err(library_fault)
            }
            Self::Azure(key) => AzureAuthorizer::new(key, scope).try_authorize(request).map_err(library_fault),
            Self::Bearer(token) => {
                let invalid = |_| Cause::Refused.fault("the access token has a control character");
                let value = HeaderValue::try_from(format!("Bearer {token}")).map_err(invalid)?;
                request.headers_mut().insert(header::AUTHORIZATION, value);
                Ok(())
            }
        }
    }
}

/// Credentials that a service or a program has issued.
pub struct Lease {
    pub secret: Secret,
    pub expires: Option<SystemTime>,
}

/// What one request is sent with.
#[derive(Clone, PartialEq)]
pub enum Signer {
    /// With the reason, which a refusal shows.
    Unsigned(Fault),
    /// Unsigned, while the machine's role is being looked for.
    Pending,
    /// With whose they are, as in "the credentials in the environment".
    Signed(Arc<Secret>, String),
}

#[derive(Clone)]
pub struct Login(Kind);

#[derive(Clone)]
enum Kind {
    Fixed(Signer),
    Issued(Arc<Issued>),
}

impl Login {
    pub fn unsigned(reason: Fault) -> Self {
        Self(Kind::Fixed(Signer::Unsigned(reason)))
    }

    /// The login of the node's user for public sources.
    pub fn anonymous() -> Self {
        Self::unsigned(Cause::Refused.fault("public sources are read without credentials"))
    }

    /// `origin` follows "the credentials", as "in the environment" does.
    pub fn fixed(secret: Secret, origin: &str) -> Self {
        Self(Kind::Fixed(Signer::Signed(Arc::new(secret), format!("the credentials {origin}"))))
    }

    /// Credentials are issued anew if they are near their end, or if they are the `refused` ones.
    pub(super) async fn signer(&self, refused: Option<&Signer>) -> Signer {
        match &self.0 {
            Kind::Fixed(signer) => signer.clone(),
            Kind::Issued(issued) => issued.signer(refused).await,
        }
    }

    /// Whether it is the machine's role, which nobody has chosen for this store.
    pub(super) fn is_the_machines(&self) -> bool {
        matches!(&self.0, Kind::Issued(issued) if issued.absent.is_some())
    }

    /// As [`Self::signer`], but it does not wait to learn whether the machine has a role. Most machines have none, and
    /// take seconds to show it.
    pub(super) async fn signer_for_reading(&self) -> Signer {
        match &self.0 {
            Kind::Issued(issued) if self.is_the_machines() && issued.state.lock().signer.is_none() => {
                issued.begin_renewal(false);
                Signer::Pending
            }
            _ => self.signer(None).await,
        }
    }

    /// What to try after a refusal. If the machine `should_have_role`, a metadata service that does not answer is
    /// only down for the moment.
    pub(super) async fn successor(&self, refused: &Signer, should_have_role: bool) -> Signer {
        let (Kind::Issued(issued), true) = (&self.0, should_have_role) else { return self.signer(Some(refused)).await };
        {
            let mut state = issued.state.lock();
            state.believed_until = state.believed_until.filter(|_| state.outage.is_none());
        }
        let signer = issued.signer(Some(refused)).await;
        issued.state.lock().outage.clone().map_or(signer, Signer::Unsigned)
    }
}

/// The logins whose credentials must be issued. They outlast the settings that they were read from.
#[derive(Default)]
pub struct Logins(Mutex<HashMap<String, Arc<Issued>>>);

impl Logins {
    /// The login of this `origin`, which is a new one unless `recipe` is the same as before. That must hold every
    /// setting of `issue` that can change while this process runs.
    pub fn issued<F: Future<Output = Result<Lease>> + Send + 'static>(
        &self,
        origin: &str,
        recipe: impl serde::Serialize,
        issue: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Login> {
        self.find(origin, recipe, None, Box::new(move || issue().boxed()))
    }

    /// As [`Self::issued`], for the machine's own role, which is the last resort. `metadata` is what
    /// [`Issuer::of_metadata`] gave, and `hint` says how else to sign in.
    pub fn of_machine<F: Future<Output = Result<Lease>> + Send + 'static>(
        &self,
        origin: &str,
        recipe: impl serde::Serialize,
        hint: &str,
        metadata: Result<Issuer>,
        issue: impl Fn(Issuer) -> F + Send + Sync + 'static,
    ) -> Result<Login> {
        let absent = Cause::Refused.fault("no credentials were found").hint(hint);
        match metadata {
            Ok(issuer) => self.find(origin, recipe, Some(absent), Box::new(move || issue(issuer.clone()).boxed())),
            Err(reason) => Ok(Login::unsigned(Fault { message: format!("{absent}, and {reason}"), ..absent })),
        }
    }

    fn find(&self, origin: &str, recipe: impl serde::Serialize, absent: Option<Fault>, issue: Issue) -> Result<Login> {
        let (key, mut known) = (text::fingerprint(&(origin, recipe))?, self.0.lock());
        if known.len() >= MAX_REMEMBERED_LOGINS {
            known.clear();
        }
        let whose = format!("the credentials {origin}");
        let new = || Arc::new(Issued { whose, absent, issue, state: Mutex::default(), turn: Arc::default() });
        Ok(Login(Kind::Issued(known.entry(key).or_insert_with(new).clone())))
    }
}

type Issue = Box<dyn Fn() -> BoxFuture<'static, Result<Lease>> + Send + Sync>;

struct Issued {
    whose: String,
    /// The reason to give if this login may well not exist.
    absent: Option<Fault>,
    issue: Issue,
    state: Mutex<State>,
    /// Held while credentials are being issued.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// The times are the wall clock's, which goes on while a machine is suspended.
#[derive(Default)]
struct State {
    signer: Option<Signer>,
    renew_at: Option<SystemTime>,
    expires: Option<SystemTime>,
    /// Until then a refusal renews nothing. Stores also refuse good credentials, for each key that they may not read.
    believed_until: Option<SystemTime>,
    has_been_issued: bool,
    /// The passing fault that was taken to mean that the machine has no role.
    outage: Option<Fault>,
}

fn has_come(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}

impl Issued {
    async fn signer(self: &Arc<Self>, refused: Option<&Signer>) -> Signer {
        let (usable, is_due) = {
            let state = self.state.lock();
            let is_open_to_doubt = state.believed_until.is_none() || has_come(state.believed_until);
            let is_spent = has_come(state.expires) || is_open_to_doubt && state.signer.as_ref() == refused;
            (state.signer.clone().filter(|_| !is_spent), has_come(state.renew_at))
        };
        if is_due || usable.is_none() {
            self.begin_renewal(refused.is_some());
        }
        if let Some(signer) = usable {
            return signer;
        }
        drop(self.turn.lock().await);
        let lost = || Signer::Unsigned(Cause::Transient.fault(format!("cannot get {}", self.whose)));
        self.state.lock().signer.clone().unwrap_or_else(lost)
    }

    /// It is a task of its own, so that a request that times out does not make the next one start over.
    fn begin_renewal(self: &Arc<Self>, was_refused: bool) {
        let Ok(turn) = self.turn.clone().try_lock_owned() else { return };
        let issued = self.clone();
        tokio::spawn(async move {
            issued.renew(was_refused).await;
            drop(turn);
        });
    }

    async fn renew(&self, was_refused: bool) {
        let silent = |_| Err(Cause::Timeout.fault(format!("there was no answer for {TIME_LIMIT:?}")));
        let outcome = tokio::time::timeout(TIME_LIMIT, (self.issue)()).await.unwrap_or_else(silent);
        let (mut state, now) = (self.state.lock(), SystemTime::now());
        let believed_until = was_refused.then(|| now + RENEWAL_PAUSE);
        let fault = match outcome {
            Ok(Lease { secret, expires }) => {
                let life = expires.map(|end| end.duration_since(now).unwrap_or_default());
                let renew_at = life.map(|life| now + life.saturating_sub(RENEW_BEFORE).max(life / 2));
                let signer = Some(Signer::Signed(Arc::new(secret), self.whose.clone()));
                *state = State { signer, renew_at, expires, believed_until, has_been_issued: true, outage: None };
                return;
            }
            Err(fault) => fault,
        };
        if matches!(state.signer, Some(Signer::Signed(..))) && !has_come(state.expires) && !was_refused {
            state.renew_at = Some(now + RENEWAL_PAUSE);
            return;
        }
        let is_absent = !state.has_been_issued && fault.outlook != Outlook::Later;
        let failure = fault.clone().during(format!("cannot get {}", self.whose));
        let (reason, believed_until, outage) = match self.absent.clone().filter(|_| is_absent) {
            Some(absent) => {
                let message = format!("{absent}, and the metadata service gave none: {fault}");
                (Fault { message, ..absent }, Some(now + RENEWAL_PAUSE), Some(failure).filter(Fault::may_be_retried))
            }
            // The user may put it right at any moment, as by signing in again.
            None => (failure, None, None),
        };
        let (signer, renew_at) = (Some(Signer::Unsigned(reason)), Some(now + ABSENCE_LASTS));
        *state = State { signer, renew_at, expires: None, believed_until, outage, ..*state };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use super::*;

    /// A login whose keys are numbered, and how often it has been asked. `life` says how long each lasts, if it is issued.
    fn numbered(life: fn(u32) -> Option<Duration>) -> (Login, Arc<AtomicU32>) {
        let count = Arc::new(AtomicU32::new(0));
        let counter = count.clone();
        let issue = move || {
            let number = counter.fetch_add(1, SeqCst) + 1;
            let secret = Secret::Aws(AwsCredential { key_id: number.to_string(), secret_key: "s".into(), token: None });
            let lease = life(number).map(|life| Lease { secret, expires: Some(SystemTime::now() + life) });
            std::future::ready(lease.ok_or_else(|| Cause::Transient.fault("it is down")))
        };
        (Logins::default().issued("of a test", (), issue).unwrap(), count)
    }

    #[tokio::test]
    async fn many_requests_and_refusals_share_one_renewal() {
        let (login, count) = numbered(|_| Some(Duration::from_hours(1)));
        let first = futures_util::future::join_all((0..20).map(|_| login.signer(None))).await.remove(0);
        assert_eq!(count.load(SeqCst), 1);
        let second = login.signer(Some(&first)).await;
        assert!(second != first && login.signer(Some(&second)).await == second);
        assert_eq!(count.load(SeqCst), 2);
    }

    #[tokio::test]
    async fn credentials_are_used_to_their_end_while_they_cannot_be_renewed() {
        let (login, count) = numbered(|number| (number == 1).then_some(Duration::from_hours(1)));
        let (first, Kind::Issued(issued)) = (login.signer(None).await, &login.0) else { panic!() };
        issued.state.lock().renew_at = Some(SystemTime::UNIX_EPOCH);
        assert!(login.signer(None).await == first);
        drop(issued.turn.lock().await);
        assert!(count.load(SeqCst) == 2 && login.signer(None).await == first);
        issued.state.lock().expires = Some(SystemTime::UNIX_EPOCH);
        assert!(matches!(login.signer(None).await, Signer::Unsigned(fault) if fault.may_be_retried()));
    }
}
