//! Many requests in flight to several brokers, driven from one thread.
//!
//! - Every call ends in exactly one [`Completion`].
//! - A connection on which anything fails or times out is closed, and all its calls fail.
//! - Each connection has a thread that only reads. It passes on no more responses than are awaited.

use std::collections::HashMap;
use std::io::Write;
use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use smol_str::SmolStr;

use super::{Cluster, Error, cluster};
use crate::net::blocking::{self, Client};
use crate::protocol::signature::Credentials;
use crate::protocol::{Envelope, Frame};
use crate::tls::Tls;
use crate::tls::blocking::Stream;

/// A broker that failed is not dialled again for this long, so a burst of calls waits for it once.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// `T` is what the caller wants back with each answer.
pub(super) struct Links<T> {
    timeout: Duration,
    tls: Option<Tls>,
    credentials: Option<Credentials>,
    open: HashMap<SmolStr, Link<T>>,
    failed: HashMap<SmolStr, (Instant, Error)>,
    last_serial: u64,
    completions: Vec<Completion<T>>,
    signals: mpsc::Receiver<Signal>,
    signaller: mpsc::Sender<Signal>,
}

pub(super) struct Completion<T> {
    pub context: T,
    pub response: Result<Frame, Error>,
    pub took: Duration,
}

struct Link<T> {
    /// Tells this connection from earlier ones to the same address.
    serial: u64,
    stream: Stream,
    last_opaque: i32,
    calls: HashMap<i32, Call<T>>,
    awaited: Arc<AtomicUsize>,
}

struct Call<T> {
    context: T,
    sent: Instant,
    deadline: Instant,
}

enum Signal {
    Wake,
    Read {
        address: SmolStr,
        serial: u64,
        at: Instant,
        response: Box<Result<Frame, blocking::Error>>,
    },
}

impl<T> Links<T> {
    pub fn new(cluster: &Cluster) -> Self {
        let (signaller, signals) = mpsc::channel();
        Self {
            timeout: cluster.timeout(),
            credentials: cluster.credentials.clone(),
            tls: cluster.tls(),
            open: HashMap::new(),
            failed: HashMap::new(),
            last_serial: 0,
            completions: Vec::new(),
            signals,
            signaller,
        }
    }

    /// Lets another thread end a [`wait`](Self::wait).
    pub fn waker(&self) -> impl Fn() + Send + use<T> {
        let signaller = self.signaller.clone();
        move || drop(signaller.send(Signal::Wake))
    }

    /// Sends a request that the broker may keep for `hold` on top of the timeout.
    pub fn call(
        &mut self,
        address: &SmolStr,
        hold: Duration,
        context: T,
        write: impl FnOnce(&T, Envelope, &mut Vec<u8>),
    ) {
        let patience = self.timeout + hold;
        match self.send(address, false, |to, out| write(&context, to, out)) {
            Ok(link) => {
                let sent = Instant::now();
                let call = Call {
                    context,
                    sent,
                    deadline: sent + patience,
                };
                link.calls.insert(link.last_opaque, call);
            }
            Err(error) => self.completions.push(Completion {
                context,
                response: Err(error),
                took: Duration::ZERO,
            }),
        }
    }

    /// Sends a request that gets no response.
    pub fn post(
        &mut self,
        address: &SmolStr,
        write: impl FnOnce(Envelope, &mut Vec<u8>),
    ) -> Result<(), Error> {
        self.send(address, true, write).map(drop)
    }

    /// The calls that have ended. If there are none it waits for one, for the waker or for `until`.
    pub fn wait(&mut self, until: Instant) -> Vec<Completion<T>> {
        if self.completions.is_empty() {
            let deadlines = self.open.values().filter_map(Link::deadline);
            let until = deadlines.fold(until, Instant::min);
            let patience = until.saturating_duration_since(Instant::now());
            if let Ok(signal) = self.signals.recv_timeout(patience) {
                self.take(signal);
            }
        }
        // Responses that arrived while this thread was held up are not late.
        let now = Instant::now();
        while let Ok(signal) = self.signals.try_recv() {
            self.take(signal);
        }
        let is_late = |link: &Link<T>| link.deadline().is_some_and(|deadline| deadline <= now);
        let late = self.open.iter().filter(|(_, link)| is_late(link));
        for address in late.map(|(it, _)| it.clone()).collect::<Vec<_>>() {
            let cause = blocking::Error::Timeout(self.timeout);
            self.fail(&address, Error::unreachable(&address, cause));
        }
        mem::take(&mut self.completions)
    }

    fn take(&mut self, signal: Signal) {
        let Signal::Read {
            address,
            serial,
            at,
            response,
        } = signal
        else {
            return;
        };
        let Some(link) = self.open.get_mut(&address).filter(|it| it.serial == serial) else {
            return;
        };
        match *response {
            Ok(frame) => {
                if let Some(call) = link.calls.remove(&frame.opaque()) {
                    self.completions.push(Completion {
                        context: call.context,
                        response: Ok(frame),
                        took: at.saturating_duration_since(call.sent),
                    });
                }
            }
            // Brokers close idle connections.
            Err(_) if link.calls.is_empty() => drop(self.open.remove(&address)),
            Err(cause) => self.fail(&address, Error::unreachable(&address, cause)),
        }
    }

    fn send(
        &mut self,
        address: &SmolStr,
        one_way: bool,
        write: impl FnOnce(Envelope, &mut Vec<u8>),
    ) -> Result<&mut Link<T>, Error> {
        self.failed.retain(|_, (at, _)| at.elapsed() < REDIAL_PAUSE);
        if let Some((_, error)) = self.failed.get(address) {
            return Err(error.clone());
        }
        let mut link = match self.open.remove(address) {
            Some(link) => link,
            None => self
                .dial(address)
                .inspect_err(|error| self.fail(address, error.clone()))?,
        };
        let written = link.write(one_way, |envelope, out| {
            write(envelope, out);
            if let Some(credentials) = &self.credentials {
                credentials.sign_encoded(out, 0);
            }
        });
        self.open.insert(address.clone(), link);
        if let Err(cause) = written {
            let error = match cause.kind() {
                io::ErrorKind::WouldBlock => Error::unreachable(address, "it has stopped reading"),
                _ => Error::unreachable(address, cause),
            };
            self.fail(address, error.clone());
            return Err(error);
        }
        Ok(self.open.get_mut(address).expect("it was just put there"))
    }

    fn dial(&mut self, address: &SmolStr) -> Result<Link<T>, Error> {
        let failed = |error: io::Error| Error::unreachable(address, error);
        let client = cluster::connect(address, self.timeout, self.tls.as_ref())?;
        self.last_serial += 1;
        let link = Link {
            serial: self.last_serial,
            stream: client.stream().try_clone().map_err(failed)?,
            last_opaque: 0,
            calls: HashMap::new(),
            awaited: Arc::default(),
        };
        let (address, serial) = (address.clone(), link.serial);
        let (awaited, signaller) = (link.awaited.clone(), self.signaller.clone());
        let pass_on = move |response| {
            drop(signaller.send(Signal::Read {
                address: address.clone(),
                serial,
                at: Instant::now(),
                response: Box::new(response),
            }));
        };
        let reader = thread::Builder::new().spawn(move || read(client, &awaited, pass_on));
        reader.map(|_| link).map_err(failed)
    }

    fn fail(&mut self, address: &SmolStr, error: Error) {
        if let Some(mut link) = self.open.remove(address) {
            let failed = link.calls.drain().map(|(_, call)| Completion {
                context: call.context,
                response: Err(error.clone()),
                took: call.sent.elapsed(),
            });
            self.completions.extend(failed);
        }
        self.failed.insert(address.clone(), (Instant::now(), error));
    }
}

impl<T> Link<T> {
    fn deadline(&self) -> Option<Instant> {
        self.calls.values().map(|call| call.deadline).min()
    }

    fn write(
        &mut self,
        one_way: bool,
        write: impl FnOnce(Envelope, &mut Vec<u8>),
    ) -> io::Result<()> {
        self.last_opaque = self.last_opaque.wrapping_add(1);
        let envelope = Envelope {
            one_way,
            ..Envelope::call(self.last_opaque)
        };
        let mut frame = Vec::new();
        write(envelope, &mut frame);
        self.awaited.fetch_add(usize::from(!one_way), SeqCst);
        self.stream.write_all(&frame)
    }
}

impl<T> Drop for Link<T> {
    /// Ends the reading thread.
    fn drop(&mut self) {
        let _ = self.stream.socket().shutdown(Shutdown::Both);
    }
}

fn read(
    mut client: Client,
    awaited: &AtomicUsize,
    pass_on: impl Fn(Result<Frame, blocking::Error>),
) {
    client.set_timeout(Duration::from_secs(3600));
    loop {
        match client.receive() {
            // Only this thread lowers the count.
            Ok(frame) if frame.is_response() && awaited.load(SeqCst) > 0 => {
                awaited.fetch_sub(1, SeqCst);
                pass_on(Ok(frame));
            }
            Ok(_) | Err(blocking::Error::Timeout(_)) => {}
            Err(error) => return pass_on(Err(error)),
        }
    }
}
