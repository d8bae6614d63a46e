//! Takes each request through its row of the table: who asks, whether this broker may answer, and the handler.

use std::net::IpAddr;
use std::rc::Rc;

use corestage_shards::runtime;

use super::Remoting;
use super::table::{self, Handler, Permission, Role, Task};
use crate::auth::{Authorizer, Origin, Principal};
use crate::broker::{self, Admin, Backpressure, Broker};
use crate::model::Result;
use crate::net::{Connection, Flow, Responder, Service};
use crate::protocol::signature::{ACCESS_KEY, SigningKey};
use crate::protocol::{Frame, Refusal, Response};

/// A request, on the core of its connection.
pub struct Call {
    pub broker: Rc<Broker>,
    pub session: Rc<broker::Session>,
    pub who: Principal,
    pub origin: Origin,
    pub frame: Frame,
}

pub type Answer = Result<Response, Refusal>;

impl Call {
    /// The operations that only admins may call.
    pub fn admin(&self) -> Result<Admin> {
        as_admin(&self.broker, &self.who, &self.frame)
    }
}

impl Service for Remoting {
    fn handle(self: &Rc<Self>, frame: Frame, responder: Responder) -> Flow {
        match self.admit(responder.connection(), &frame) {
            Ok((who, Handler::Direct(handler))) => handler(self, who, frame, responder),
            Ok((who, Handler::Task(size, handler))) => {
                self.spawn(size, handler, who, frame, responder)
            }
            Err(refusal) => refuse(responder, refusal),
        }
    }

    fn closed(self: &Rc<Self>, connection: &Rc<Connection>) {
        let session = self.sessions.borrow_mut().remove(&connection.id());
        if let Some(session) = session {
            self.broker.close_session(&session.client);
        }
    }
}

/// Who signed a request from `ip`. `scratch` is reused, so that a check allocates nothing.
#[inline]
pub fn authenticate(
    authorizer: &Authorizer,
    ip: IpAddr,
    frame: &Frame,
    heeds_white_lists: bool,
    scratch: &mut Vec<u8>,
) -> Result<Principal> {
    if !authorizer.is_on() {
        return Ok(Principal::Unchecked);
    }
    let access_key = frame.field(ACCESS_KEY).map(|key| key.text());
    let is_signed = |key: &SigningKey| key.has_signed(frame, scratch);
    authorizer.authenticate(
        ip,
        heeds_white_lists,
        access_key.as_deref(),
        is_signed,
        frame.request_code(),
    )
}

impl Remoting {
    fn admit(
        &self,
        connection: &Connection,
        frame: &Frame,
    ) -> Result<(Principal, Handler), Refusal> {
        let (code, ip) = (frame.request_code(), connection.peer().ip());
        let row = table::row(code);
        let heeds_white_lists = row.is_none_or(|it| it.permission != Permission::SignedAdmin);
        let scratch = &mut self.scratch.borrow_mut();
        let who = authenticate(
            self.broker.authorizer(),
            ip,
            frame,
            heeds_white_lists,
            scratch,
        )?;
        let row = row.ok_or_else(|| Refusal::unsupported(code))?;
        if row.permission != Permission::Account {
            as_admin(&self.broker, &who, frame)?;
        }
        if let Role::Master(code) = row.role {
            self.broker
                .require_master()
                .map_err(|error| Refusal::new(code, error))?;
        }
        Ok((who, row.handler))
    }

    fn spawn(
        self: &Rc<Self>,
        size: table::Size,
        handler: Task,
        who: Principal,
        frame: Frame,
        responder: Responder,
    ) -> Flow {
        let (remoting, session) = (self.clone(), self.session(responder.connection()));
        let running = session.begin_handler(frame.frame_bytes());
        let call = Call {
            broker: self.broker.clone(),
            session: session.client.clone(),
            who,
            origin: Origin {
                ip: session.client.address.ip(),
                has_checked_certificate: responder.connection().has_checked_certificate(),
            },
            frame,
        };
        runtime::spawn(async move {
            // The whole guard, not only the field that is used.
            let running = running;
            if size == table::Size::Small {
                return responder.send(handler(call).await);
            }
            let _own_turn = running.0.bulky_answers.acquire().await;
            responder.connection().decongested().await;
            if !responder.connection().is_closed() {
                let _turn = match size {
                    table::Size::Bulky => Some(remoting.bulky_answers.acquire().await),
                    _ => None,
                };
                responder.send(handler(call).await);
            }
        });
        match session.has_room() {
            true => Flow::Continue,
            false => Flow::pause(async move { session.room().await }),
        }
    }
}

pub(super) fn refuse(responder: Responder, refusal: impl Into<Refusal>) -> Flow {
    responder.send(refusal.into());
    Flow::Continue
}

impl From<Backpressure> for Flow {
    #[inline]
    fn from(backpressure: Backpressure) -> Self {
        match backpressure {
            Backpressure::None => Self::Continue,
            Backpressure::Wait(until) => Self::Pause(until),
        }
    }
}

fn as_admin(broker: &Rc<Broker>, who: &Principal, frame: &Frame) -> Result<Admin> {
    broker.admin(
        who,
        format_args!("make the request {}", frame.request_code()),
    )
}
