//! A real server and its clients, on one executor and loopback sockets.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::runtime;
use corestage_shards::signal::Signal;
use futures_lite::future::zip;

use super::*;
use crate::protocol::{
    Encoding, FRAME_BYTES_MAX, Frame, Request, RequestCode, Response, ResponseCode,
};

const PATIENCE: Duration = Duration::from_secs(120);

/// Three eighths are for requests, and half is for replies.
const BUFFER_BYTES: usize = 32 << 20;

const ECHO: RequestCode = RequestCode(1);
/// Kept unanswered in `held`.
const HOLD: RequestCode = RequestCode(2);
const PARK: RequestCode = RequestCode(3);
/// Pauses its connection until `released`.
const PAUSE: RequestCode = RequestCode(4);
/// Answered with as many bytes as the field `bytes` says.
const FILL: RequestCode = RequestCode(5);

#[derive(Default)]
struct Probe {
    handled: RefCell<Vec<i32>>,
    last: RefCell<Option<Rc<Connection>>>,
    held: RefCell<Vec<Responder>>,
    released: Cell<bool>,
    closed: Cell<usize>,
    changed: Signal,
}

impl Service for Probe {
    fn handle(self: &Rc<Self>, request: Frame, mut responder: Responder) -> Flow {
        self.handled.borrow_mut().push(request.opaque());
        self.last.replace(Some(responder.connection().clone()));
        self.changed.notify();
        match request.request_code() {
            HOLD => self.held.borrow_mut().push(responder),
            PARK => {
                responder.park();
                self.held.borrow_mut().push(responder);
            }
            PAUSE => {
                let this = self.clone();
                return Flow::pause(async move {
                    this.changed.until(|| this.released.get()).await;
                    responder.send(Response::success());
                });
            }
            FILL => responder
                .send(Response::success().body(vec![0; request.required("bytes").unwrap()])),
            _ => responder.send(Response::success().body(request.into_body())),
        }
        Flow::Continue
    }

    fn closed(self: &Rc<Self>, _: &Rc<Connection>) {
        self.closed.set(self.closed.get() + 1);
        self.changed.notify();
    }
}

impl Probe {
    fn count(&self) -> usize {
        self.handled.borrow().len()
    }

    fn release(&self) {
        self.released.set(true);
        self.changed.notify();
    }

    fn answer_held(&self, response: Response) {
        self.held.take().remove(0).send(response);
    }

    async fn has_closed_one(&self) {
        self.changed.until(|| self.closed.get() == 1).await;
    }

    async fn has_handled(&self, count: usize) -> Rc<Connection> {
        self.changed.until(|| self.count() >= count).await;
        self.last.borrow().clone().unwrap()
    }
}

struct Rig {
    probe: Rc<Probe>,
    server: Rc<Server<Probe>>,
    address: SocketAddr,
}

impl Rig {
    fn new() -> Self {
        Self::with(Duration::ZERO, 100)
    }

    fn with(idle_time: Duration, connections_max: usize) -> Self {
        let listener = bind(([127, 0, 0, 1], 0).into(), 128, "listenPort").unwrap();
        let (address, probe) = (listener.local_addr().unwrap(), Rc::<Probe>::default());
        let server = Server::new(
            probe.clone(),
            idle_time,
            super::Memory::new(BUFFER_BYTES),
            Default::default(),
        );
        let (acceptor, limit) = (server.clone(), ConnectionLimit::new(connections_max, 0));
        let place = async move |accepted| acceptor.serve(accepted);
        runtime::spawn(accept(listener, limit, std::future::pending(), place));
        Self {
            probe,
            server,
            address,
        }
    }

    async fn client(&self) -> Client {
        let (name, tls) = (self.address.to_string(), crate::tls::Tls::default());
        Client::dial(&name, PATIENCE, &tls).await.unwrap()
    }

    /// Runs a blocking client on another thread.
    async fn peer<T: Send + 'static>(
        &self,
        script: impl FnOnce(blocking::Client) -> T + Send + 'static,
    ) -> T {
        let address = self.address;
        let (report, reported) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            report.send(script(
                blocking::Client::connect(address, PATIENCE).unwrap(),
            ))
        });
        runtime::blocking(move || reported.recv().ok())
            .await
            .expect("the peer's script passes")
    }

    /// A round trip on a new connection, which also gives the others every chance to run.
    async fn assert_serves_others(&self) {
        assert_echoes(&*self.client().await).await;
    }
}

async fn assert_echoes(connection: &Connection) {
    let request = Request::new(ECHO).body("hi");
    let reply = connection.call(&request, PATIENCE).await;
    assert_eq!(reply.unwrap().body(), b"hi");
}

fn run(test: impl Future<Output = ()>) {
    runtime::block_on(runtime::timeout(PATIENCE, test))
        .unwrap()
        .expect("the test ends");
}

#[test]
fn pipelined_requests_are_handled_in_order_and_answered_in_their_encoding() {
    run(async {
        let rig = Rig::new();
        rig.peer(|mut peer| {
            peer.send_one_way(&Request::new(ECHO)).unwrap();
            let encoding = |n: usize| [Encoding::Json, Encoding::Binary][n % 2];
            for n in 0..1000 {
                peer.set_encoding(encoding(n));
                peer.send(&Request::new(ECHO).body(vec![n as u8; n]))
                    .unwrap();
            }
            for n in 0..1000 {
                let reply = peer.receive().unwrap();
                assert_eq!(
                    (reply.encoding(), reply.body()),
                    (encoding(n), &*vec![n as u8; n])
                );
            }
        })
        .await;
        assert_eq!(*rig.probe.handled.borrow(), Vec::from_iter(1..=1001));
    });
}

#[test]
fn two_peers_that_both_send_a_lot_do_not_deadlock() {
    run(async {
        let rig = Rig::new();
        let (client, request) = (
            rig.client().await,
            Request::new(ECHO).body(vec![7; FRAME_BYTES_MAX - 200]),
        );
        let calls =
            (0..6).map(|_| async { client.call(&request, PATIENCE).await.unwrap().body().len() });
        let sizes = futures_util::future::join_all(calls).await;
        assert_eq!(sizes, [FRAME_BYTES_MAX - 200; 6]);
    });
}

#[test]
fn what_a_peer_sent_before_hanging_up_is_all_handled() {
    run(async {
        let rig = Rig::new();
        rig.peer(|mut peer| {
            peer.send(&Request::new(PAUSE)).unwrap();
            for _ in 0..50 {
                peer.send(&Request::new(ECHO)).unwrap();
            }
            // Otherwise the peer's kernel drops what it has not sent yet, when the first reply comes.
            let socket = socket2::SockRef::from(peer.stream().socket());
            socket.set_linger(Some(PATIENCE)).unwrap();
        })
        .await;
        rig.probe.release();
        rig.probe.has_closed_one().await;
        assert_eq!(rig.probe.count(), 51);
    });
}

#[test]
fn a_pause_holds_back_one_connection_but_not_its_replies() {
    run(async {
        let rig = Rig::new();
        let client = rig.client().await;
        let call = async |code| client.call(&Request::new(code), PATIENCE).await.unwrap();
        let early = async {
            call(HOLD).await;
            rig.assert_serves_others().await;
            assert_eq!(*rig.probe.handled.borrow(), [1, 2, 1]);
            rig.probe.release();
        };
        let answer_held = async {
            rig.probe.has_handled(2).await;
            rig.probe.answer_held(Response::success());
        };
        zip(zip(early, zip(call(PAUSE), call(ECHO))), answer_held).await;
    });
}

#[test]
fn a_peer_that_does_not_read_is_not_read_from_until_it_does() {
    run(async {
        let rig = Rig::new();
        let request = Request::new(FILL).field("bytes", 1 << 20);
        let mut peer = rig
            .peer(move |mut peer| {
                for _ in 0..200 {
                    peer.send(&request).unwrap();
                }
                peer
            })
            .await;
        let connection = rig.probe.has_handled(1).await;
        rig.probe.changed.until(|| connection.is_congested()).await;
        rig.assert_serves_others().await;
        assert!(connection.unsent_bytes() < 6 << 20 && rig.probe.count() < 100);
        runtime::blocking(move || peer.response(200).map(drop).unwrap()).await;
    });
}

#[test]
fn large_requests_wait_for_memory_until_earlier_ones_are_answered() {
    run(async {
        let (rig, mut clients) = (Rig::new(), Vec::new());
        for _ in 0..8 {
            let client = rig.client().await;
            let request = Request::new(HOLD).body(vec![0; 5 << 20]);
            client.send_one_way(&request).unwrap();
            clients.push(client);
        }
        for handled in 2..=8 {
            rig.probe.has_handled(handled).await;
            assert_eq!(rig.probe.held.borrow().len(), 2);
            assert!(rig.server.buffered_bytes() < 12 << 20);
            rig.probe.held.borrow_mut().pop();
        }
        rig.probe.held.take();
        assert_eq!(rig.server.buffered_bytes(), 0);
    });
}

#[test]
fn a_half_sent_frame_is_closed_once_another_needs_its_memory() {
    run(async {
        let rig = Rig::new();
        let mut half = vec![0; 100 << 10];
        half[..4].copy_from_slice(&(12u32 << 20).to_be_bytes());
        let mut stuck = runtime::connect(rig.address, PATIENCE).await.unwrap();
        futures_lite::AsyncWriteExt::write_all(&mut stuck, &half)
            .await
            .unwrap();
        while rig.server.buffered_bytes() < 12 << 20 {
            runtime::sleep(Duration::from_millis(1)).await;
        }
        let client = rig.client().await;
        assert_echoes(&client).await;
        assert_eq!(rig.probe.closed.get(), 0);

        let request = Request::new(ECHO).body(vec![0; 1 << 20]);
        let reply = client.call(&request, PATIENCE).await.unwrap();
        assert_eq!((reply.body().len(), rig.probe.closed.get()), (1 << 20, 1));
    });
}

#[test]
fn a_peer_that_does_not_read_is_closed_once_its_replies_make_memory_short() {
    run(async {
        let rig = Rig::new();
        let request = Request::new(FILL).field("bytes", 15 << 20);
        let ask = move |mut peer: blocking::Client| peer.send(&request).map(|_| peer);
        let _stuck = rig.peer(ask).await.unwrap();
        rig.probe.has_handled(1).await;
        let client = rig.client().await;
        assert_echoes(&client).await;
        let healthy = rig.probe.has_handled(2).await;
        let small = futures_lite::future::poll_once(healthy.room_for_reply(1000));
        assert!(small.await.is_some());
        drop(healthy.room_for_reply(4 << 20).await);
        rig.probe.has_closed_one().await;
        assert!(!healthy.is_closed() && rig.server.buffered_bytes() == 0);
    });
}

#[test]
fn requests_in_flight_are_bounded_and_parked_ones_do_not_count() {
    run(async {
        let rig = Rig::new();
        let (client, bound) = (rig.client().await, connection::IN_FLIGHT_MAX);
        for code in [PARK, HOLD] {
            (0..=bound).for_each(|_| client.send_one_way(&Request::new(code)).unwrap());
        }
        rig.probe.has_handled(2 * bound + 1).await;
        rig.assert_serves_others().await;
        assert_eq!(rig.probe.held.borrow().len(), 2 * bound + 1);
        rig.probe.held.borrow_mut().pop();
        rig.probe.has_handled(2 * bound + 3).await;
    });
}

#[test]
fn a_bad_frame_closes_its_own_connection_alone() {
    run(async {
        let rig = Rig::new();
        let bystander = rig.client().await;
        for bad in [
            &b"\x7F\xFF\xFF\xFF"[..],
            b"\0\0\0\x05\0\0\0\x01{",
            b"\x16\x03\x01\x02\0",
        ] {
            rig.peer(|mut peer| {
                peer.send_bytes(bad).unwrap();
                assert!(matches!(peer.receive(), Err(blocking::Error::Closed)));
            })
            .await;
        }
        bystander.call(&Request::new(ECHO), PATIENCE).await.unwrap();
        assert_eq!(rig.probe.closed.get(), 3);
    });
}

#[test]
fn a_dropped_or_oversized_answer_becomes_an_error() {
    run(async {
        let rig = Rig::new();
        let client = rig.client().await;
        let drop_it = async {
            rig.probe.has_handled(1).await;
            rig.probe.held.take();
        };
        let (dropped, ()) = zip(client.call(&Request::new(HOLD), PATIENCE), drop_it).await;
        let oversized = client
            .call(
                &Request::new(FILL).field("bytes", FRAME_BYTES_MAX),
                PATIENCE,
            )
            .await;
        for reply in [dropped, oversized] {
            assert_eq!(reply.unwrap().response_code(), ResponseCode::SYSTEM_ERROR);
        }
    });
}

#[test]
fn a_server_can_call_its_client_and_a_call_ends_on_timeout_or_close() {
    run(async {
        let (rig, inner) = (Rig::new(), Rc::<Probe>::default());
        let client = Client::connect(rig.address, PATIENCE, None, inner.clone())
            .await
            .unwrap();
        client.send_one_way(&Request::new(ECHO)).unwrap();
        let connection = rig.probe.has_handled(1).await;
        assert_eq!(connection.peer(), client.local());

        let brief = Duration::from_millis(1);
        assert_eq!(
            connection.call(&Request::new(HOLD), brief).await.err(),
            Some(CallError::Timeout(brief))
        );
        inner.has_handled(1).await;
        inner.answer_held(Response::success().body("late"));
        assert_echoes(&connection).await;

        let hang_up = async {
            inner.has_handled(3).await;
            drop(client);
        };
        let (reply, ()) = zip(connection.call(&Request::new(HOLD), PATIENCE), hang_up).await;
        assert_eq!(reply.err(), Some(CallError::Closed));
    });
}

#[test]
fn an_idle_connection_is_closed() {
    run(async {
        let rig = Rig::with(Duration::from_millis(40), 1);
        let started = std::time::Instant::now();
        rig.client().await.closed().await;
        assert!(started.elapsed() >= Duration::from_millis(40));
    });
}

#[test]
fn a_connection_past_the_limit_is_closed_until_another_leaves() {
    run(async {
        let rig = Rig::with(Duration::ZERO, 1);
        let first = rig.client().await;
        rig.client().await.closed().await;
        drop(first);
        rig.probe.has_closed_one().await;
        rig.assert_serves_others().await;
    });
}

#[test]
fn a_drain_answers_what_is_in_flight_and_takes_nothing_new() {
    run(async {
        let rig = Rig::new();
        let client = rig.client().await;
        let answer_late = async {
            client.send_one_way(&Request::new(ECHO)).unwrap();
            client.flushed().await;
            rig.probe
                .answer_held(Response::success().body(vec![1; 8 << 20]));
        };
        let stop = async {
            rig.probe.has_handled(1).await;
            zip(rig.server.drain(PATIENCE), answer_late).await;
        };
        let (reply, ()) = zip(client.call(&Request::new(HOLD), PATIENCE), stop).await;
        assert_eq!(reply.unwrap().body().len(), 8 << 20);
        assert_eq!(
            (
                rig.probe.count(),
                rig.probe.closed.get(),
                rig.server.connection_count()
            ),
            (1, 1, 0)
        );
    });
}

#[test]
fn a_drain_cuts_off_what_does_not_finish() {
    run(async {
        let rig = Rig::new();
        let client = rig.client().await;
        client.send_one_way(&Request::new(HOLD)).unwrap();
        rig.probe.has_handled(1).await;
        rig.server.drain(Duration::from_millis(1)).await;
        client.closed().await;
    });
}

#[test]
fn a_taken_port_is_refused_with_the_remedy() {
    let owner = bind(([127, 0, 0, 1], 0).into(), 1, "listenPort").unwrap();
    let error = bind(owner.local_addr().unwrap(), 1, "listenPort").unwrap_err();
    assert_eq!(error.cause.kind(), std::io::ErrorKind::AddrInUse);
    assert!(
        error.to_string().ends_with("--set listenPort=PORT"),
        "{error}"
    );
}

#[test]
fn a_mapped_peer_is_reported_as_ipv4() {
    let mapped = "[::ffff:127.0.0.1]:5".parse().unwrap();
    assert_eq!(
        Connection::new(mapped, mapped, Memory::new(0))
            .peer()
            .to_string(),
        "127.0.0.1:5"
    );
}
