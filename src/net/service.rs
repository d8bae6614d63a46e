//! What a server does with requests.

use std::pin::Pin;
use std::rc::Rc;

use super::Connection;
use super::connection::FrameRoom;
use crate::protocol::{Frame, Refusal, Reply, ReplyTo};

/// One core's handler of requests.
pub trait Service: 'static {
    /// Called for each request of a connection in turn. It must not block: it answers at once,
    /// keeps `responder` for later, or returns [`Flow::Pause`].
    fn handle(self: &Rc<Self>, request: Frame, responder: Responder) -> Flow;

    /// Takes a response that no call waits for, as after a timeout. The next frame is read once this has ended.
    fn answered(self: &Rc<Self>, _response: Frame) -> impl Future<Output = ()> {
        async {}
    }

    /// Whether it hands most requests on to other cores.
    fn uses_other_cores(&self) -> bool {
        false
    }

    /// Called once for each connection, after its last [`Self::handle`] and any pause of that.
    fn closed(self: &Rc<Self>, _connection: &Rc<Connection>) {}
}

/// Whether a connection may go on to its next request.
#[must_use]
pub enum Flow {
    Continue,
    /// Not before this future has ended. Replies still go out meanwhile, and the future is run to
    /// its end even if the connection closes.
    Pause(Pin<Box<dyn Future<Output = ()>>>),
}

impl Flow {
    pub fn pause(until: impl Future<Output = ()> + 'static) -> Self {
        Self::Pause(Box::pin(until))
    }

    /// For a caller that is in a pause of its own.
    pub async fn finish(self) {
        if let Self::Pause(pause) = self {
            pause.await;
        }
    }
}

/// The duty to answer one request. While it exists the request is in flight; if it is dropped
/// unused, the peer gets an error rather than silence.
pub struct Responder {
    connection: Rc<Connection>,
    /// `None` for a one-way request, and once it has been answered.
    to: Option<ReplyTo>,
    in_flight: bool,
    /// What a large request was given.
    room: Option<Box<FrameRoom>>,
}

impl Responder {
    pub(super) fn new(
        connection: Rc<Connection>,
        to: Option<ReplyTo>,
        room: Option<Box<FrameRoom>>,
    ) -> Self {
        connection.begin_request();
        Self {
            connection,
            to,
            in_flight: true,
            room,
        }
    }

    pub fn connection(&self) -> &Rc<Connection> {
        &self.connection
    }

    /// Queues the answer. It does nothing for a one-way request or a closed connection.
    pub fn send(mut self, reply: impl Reply) {
        if let Some(to) = self.to.take() {
            self.connection.reply(to, &reply);
        }
    }

    /// Marks a request that waits for as long as its client likes, such as a long poll. It no longer
    /// counts as in flight, so it holds up neither reading nor a shutdown; the caller bounds these.
    pub fn park(&mut self) {
        if std::mem::take(&mut self.in_flight) {
            self.connection.end_request();
            self.room = None;
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if let Some(to) = self.to.filter(|_| !self.connection.is_closed()) {
            let refusal = Refusal::system_error("the server gave up on this request; try again");
            self.connection.reply(to, &refusal);
        }
        self.park();
    }
}
