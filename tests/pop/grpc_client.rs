//! A gRPC client that sends whatever it is given, and reads only while a test waits.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use corestage::grpc::messages::{self as m, Outcome, Resource};
use h2::client::{Connection, ResponseFuture, SendRequest};
use prost::Message;

use crate::common::{Node, wait_for};
use crate::traffic::GROUP;

pub const OK: i32 = 20000;

struct Socket(TcpStream);

fn unless_blocked<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}

impl tokio::io::AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        unless_blocked(self.0.read(buffer.initialize_unfilled())).map_ok(|it| buffer.advance(it))
    }
}

impl tokio::io::AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        unless_blocked(self.0.write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}

pub struct Client {
    connection: Connection<Socket>,
    calls: SendRequest<Bytes>,
    pub headers: Vec<(&'static str, String)>,
}

pub fn with_grpc(node: Node) -> Node {
    let port = node.ports.grpc().port();
    node.set("grpcServerPort", port)
}

pub fn framed(message: &impl Message) -> Vec<u8> {
    let length = (message.encoded_len() as u32).to_be_bytes();
    [&[0][..], &length, &message.encode_to_vec()].concat()
}

impl Client {
    pub fn of(node: &Node) -> Self {
        Self::with_window(node, 16 << 20)
    }

    /// The broker can send this much of each answer before it is read.
    pub fn with_window(node: &Node, bytes: u32) -> Self {
        let socket = TcpStream::connect(node.ports.grpc()).unwrap();
        socket.set_nonblocking(true).unwrap();
        let mut builder = h2::client::Builder::new();
        builder
            .initial_window_size(bytes)
            .initial_connection_window_size(16 << 20);
        let (calls, connection) =
            futures_lite::future::block_on(builder.handshake(Socket(socket))).unwrap();
        let headers = vec![("x-mq-client-id", "client".to_owned())];
        Self {
            connection,
            calls,
            headers,
        }
    }

    pub fn finish<T>(&mut self, work: impl Future<Output = T>) -> T {
        let (mut work, context) = (pin!(work), &mut Context::from_waker(Waker::noop()));
        wait_for("the broker", || {
            _ = Pin::new(&mut self.connection).poll(context);
            match work.as_mut().poll(context) {
                Poll::Ready(result) => Some(result),
                Poll::Pending => None,
            }
        })
    }

    pub fn start(&mut self, method: &str, frames: Vec<u8>) -> Result<ResponseFuture, h2::Error> {
        let (answer, mut body) = self.open(method)?;
        body.send_data(frames.into(), true).map(|()| answer)
    }

    pub fn open(
        &mut self,
        method: &str,
    ) -> Result<(ResponseFuture, h2::SendStream<Bytes>), h2::Error> {
        let uri = format!("http://broker/apache.rocketmq.v2.MessagingService/{method}");
        let request = (self.headers.iter()).fold(http::Request::post(uri), |it, (name, value)| {
            it.header(*name, value)
        });
        self.calls
            .clone()
            .send_request(request.body(()).unwrap(), false)
    }

    pub fn call_raw<T: Message + Default>(&mut self, method: &str, frames: Vec<u8>) -> Vec<T> {
        let answer = self.start(method, frames).unwrap();
        self.read(answer)
    }

    pub fn read<T: Message + Default>(&mut self, answer: ResponseFuture) -> Vec<T> {
        let mut rest = Bytes::from(self.finish(async {
            let (mut body, mut all) = (answer.await.unwrap().into_body(), Vec::new());
            while let Some(Ok(data)) = body.data().await {
                all.extend(data);
            }
            all
        }));
        let next = || {
            let length = rest.try_get_uint(5).ok()? as usize;
            Some(T::decode(rest.split_to(length)).unwrap())
        };
        std::iter::from_fn(next).collect()
    }

    pub fn call<T: Message + Default>(&mut self, method: &str, request: &impl Message) -> T {
        self.call_raw(method, framed(request)).remove(0)
    }

    pub fn code(&mut self, method: &str, request: &impl Message) -> i32 {
        self.call::<Outcome>(method, request).status.unwrap().code
    }

    pub fn receive(&mut self, request: &m::ReceiveMessageRequest) -> Vec<m::Message> {
        let parts = self.call_raw::<m::ReceiveMessageResponse>("ReceiveMessage", framed(request));
        parts.into_iter().filter_map(|it| it.message).collect()
    }

    pub fn route(&mut self, topic: &str) -> m::QueryRouteResponse {
        let address = m::Address {
            host: "mapped.example".to_owned(),
            port: 1,
        };
        let request = m::QueryRouteRequest {
            topic: Resource::named(topic),
            endpoints: Some(m::Endpoints {
                scheme: 3,
                addresses: vec![address],
            }),
        };
        self.call("QueryRoute", &request)
    }
}

pub fn send(edit: impl FnOnce(&mut m::Message, &mut m::SystemProperties)) -> m::SendMessageRequest {
    let mut system = m::SystemProperties {
        message_id: "id".to_owned(),
        ..Default::default()
    };
    let mut message = m::Message {
        topic: Resource::named("T"),
        body: "body".into(),
        ..Default::default()
    };
    edit(&mut message, &mut system);
    message.system_properties = Some(system);
    m::SendMessageRequest {
        messages: vec![message],
    }
}

pub fn receive(tags: &str, wait_seconds: i64) -> m::ReceiveMessageRequest {
    m::ReceiveMessageRequest {
        group: Resource::named(GROUP),
        message_queue: Some(m::MessageQueue {
            topic: Resource::named("T"),
            ..Default::default()
        }),
        filter_expression: Some(m::FilterExpression {
            kind: 1,
            expression: tags.to_owned(),
        }),
        batch_size: 32,
        invisible_duration: Some(m::Time {
            seconds: 3600,
            nanos: 0,
        }),
        long_polling_timeout: Some(m::Time {
            seconds: wait_seconds,
            nanos: 0,
        }),
        ..Default::default()
    }
}

pub fn ack(group: &str, topic: &str, handle: &str) -> m::AckMessageRequest {
    let entry = m::AckMessageEntry {
        message_id: String::new(),
        receipt_handle: handle.to_owned(),
    };
    m::AckMessageRequest {
        group: Resource::named(group),
        topic: Resource::named(topic),
        entries: vec![entry],
    }
}

pub fn handle(message: &m::Message) -> String {
    message
        .system_properties
        .clone()
        .unwrap()
        .receipt_handle
        .unwrap()
}

pub fn property(name: &str, value: &str) -> Vec<m::Property> {
    vec![m::Property {
        name: name.to_owned(),
        value: value.to_owned(),
    }]
}
