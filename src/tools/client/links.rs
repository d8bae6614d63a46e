//! Many requests in flight to several brokers, sent from one thread.
//!
//! - Every call ends in exactly one [`Completion`].
//! - A connection on which anything fails or times out is closed, and all its calls fail.
//! - Each connection has a thread that reads its responses and watches its deadlines.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::Shutdown;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use smol_str::SmolStr;

use super::{Dialer, Error, Result};
use crate::net::Calls;
use crate::net::blocking::{self, Client};
use crate::protocol::{Envelope, Frame};
use crate::tls::blocking::Stream;

/// A broker that failed is not dialled again for this long, so a burst of calls waits for it once.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const DEADLINE_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// `T` is what the caller wants back with each answer.
pub(super) struct Links<T> {
    dialer: Dialer,
    open: HashMap<SmolStr, Link<T>>,
    failed: HashMap<SmolStr, (Instant, Error)>,
    /// A `None` only ends a wait.
    completions: mpsc::Receiver<Option<Completion<T>>>,
    completer: mpsc::Sender<Option<Completion<T>>>,
}

pub(super) struct Completion<T> {
    pub context: T,
    pub response: Result<Frame>,
    pub took: Duration,
}

struct Link<T> {
    stream: Stream,
    calls: Arc<Mutex<Calls<Call<T>>>>,
    reader: JoinHandle<()>,
}

struct Call<T> {
    context: T,
    /// `None` until all of the request is written.
    sent: Option<Instant>,
    patience: Duration,
    completer: mpsc::Sender<Option<Completion<T>>>,
}

impl<T: Send + 'static> Links<T> {
    pub fn new(dialer: Dialer) -> Self {
        let (completer, completions) = mpsc::channel();
        Self {
            dialer,
            open: HashMap::new(),
            failed: HashMap::new(),
            completions,
            completer,
        }
    }

    /// Lets another thread end a [`wait`](Self::wait).
    pub fn waker(&self) -> impl Fn() + Send + use<T> {
        let completer = self.completer.clone();
        move || drop(completer.send(None))
    }

    /// Sends a request that the broker may keep for `hold` on top of the timeout.
    pub fn call(
        &mut self,
        address: &SmolStr,
        hold: Duration,
        context: T,
        write: impl FnOnce(&T, Envelope, &mut Vec<u8>),
    ) {
        let call = Call {
            context,
            sent: None,
            patience: self.dialer.timeout + hold,
            completer: self.completer.clone(),
        };
        let calls = match self.link(address) {
            Ok(link) => link.calls.clone(),
            Err(error) => return call.complete(Err(error)),
        };
        let mut frame = Vec::new();
        let write = |to, out: &mut _| write(&call.context, to, out);
        let opaque = lock(&calls).frame(false, write, &mut frame);
        lock(&calls).waiting.insert(opaque, call);
        if self.write(address, &frame).is_ok()
            && let Some(call) = lock(&calls).waiting.get_mut(&opaque)
        {
            call.sent = Some(Instant::now());
        }
    }

    /// Sends a request that gets no response.
    pub fn post(
        &mut self,
        address: &SmolStr,
        write: impl FnOnce(Envelope, &mut Vec<u8>),
    ) -> Result<()> {
        let mut frame = Vec::new();
        lock(&self.link(address)?.calls).frame(true, write, &mut frame);
        self.write(address, &frame)
    }

    /// The calls that have ended. If there are none it waits for one, for the waker or for `until`.
    pub fn wait(&mut self, until: Instant) -> Vec<Completion<T>> {
        let patience = until.saturating_duration_since(Instant::now());
        let first = self.completions.recv_timeout(patience).into_iter();
        first.chain(self.completions.try_iter()).flatten().collect()
    }

    fn link(&mut self, address: &SmolStr) -> Result<&Link<T>> {
        self.failed.retain(|_, (at, _)| at.elapsed() < REDIAL_PAUSE);
        if let Some((_, error)) = self.failed.get(address) {
            return Err(error.clone());
        }
        let open = self.open.get(address);
        if open.is_none_or(|link| link.reader.is_finished()) {
            let link = self.dial(address).map_err(|it| self.fail(address, it))?;
            self.open.insert(address.clone(), link);
        }
        Ok(&self.open[address])
    }

    fn dial(&self, address: &SmolStr) -> Result<Link<T>> {
        let failed = |error: io::Error| Error::unreachable(address, error);
        let mut client = self.dialer.connect(address)?;
        let stream = client.stream().try_clone().map_err(failed)?;
        let calls = Arc::new(Mutex::new(Calls::new(self.dialer.credentials.clone())));
        let (address, timeout, shared) = (address.clone(), self.dialer.timeout, calls.clone());
        let reader = thread::Builder::new().spawn(move || {
            let error = Error::unreachable(&address, read(&mut client, &shared, timeout));
            close(client.stream(), &shared, &error);
        });
        Ok(Link {
            stream,
            calls,
            reader: reader.map_err(failed)?,
        })
    }

    /// On a connection that its reader has closed meanwhile it fails, and so ends the calls added since.
    fn write(&mut self, address: &SmolStr, frame: &[u8]) -> Result<()> {
        let link = self.open.get_mut(address).expect("it was just opened");
        let cause = match link.stream.write_all(frame) {
            Ok(()) => return Ok(()),
            Err(it) if it.kind() == io::ErrorKind::WouldBlock => {
                io::Error::other("it has stopped reading")
            }
            Err(cause) => cause,
        };
        Err(self.fail(address, Error::unreachable(address, cause)))
    }

    fn fail(&mut self, address: &SmolStr, error: Error) -> Error {
        if let Some(link) = self.open.remove(address) {
            close(&link.stream, &link.calls, &error);
        }
        let failure = (Instant::now(), error.clone());
        self.failed.insert(address.clone(), failure);
        error
    }
}

impl<T> Call<T> {
    fn waited(&self) -> Duration {
        self.sent.map_or(Duration::ZERO, |sent| sent.elapsed())
    }

    fn complete(self, response: Result<Frame>) {
        let completion = Completion {
            took: self.waited(),
            context: self.context,
            response,
        };
        let _ = self.completer.send(Some(completion));
    }
}

impl<T> Drop for Link<T> {
    /// Ends the reading thread.
    fn drop(&mut self) {
        let _ = self.stream.socket().shutdown(Shutdown::Both);
    }
}

/// Completes calls until the connection fails or one of them is late.
fn read<T>(
    client: &mut Client,
    calls: &Mutex<Calls<Call<T>>>,
    timeout: Duration,
) -> blocking::Error {
    client.set_timeout(DEADLINE_CHECK_INTERVAL);
    let mut checked = Instant::now();
    loop {
        match client.receive() {
            Ok(frame) if frame.is_response() => {
                if let Some(call) = lock(calls).waiting.remove(&frame.opaque()) {
                    call.complete(Ok(frame));
                }
            }
            Ok(_) | Err(blocking::Error::Timeout(_)) => {}
            Err(error) => return error,
        }
        if checked.elapsed() >= DEADLINE_CHECK_INTERVAL {
            checked = Instant::now();
            let is_late = |call: &Call<T>| call.waited() >= call.patience;
            if lock(calls).waiting.values().any(is_late) {
                return blocking::Error::Timeout(timeout);
            }
        }
    }
}

fn close<T>(stream: &Stream, calls: &Mutex<Calls<Call<T>>>, error: &Error) {
    let mut calls = lock(calls);
    let _ = stream.socket().shutdown(Shutdown::Both);
    for (_, call) in calls.waiting.drain() {
        call.complete(Err(error.clone()));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
