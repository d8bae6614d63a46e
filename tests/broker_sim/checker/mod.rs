//! What the clients have seen, held against the promises. A broken promise is a panic.
//!
//! - Every acknowledged message that the mode keeps reaches each group that takes it, unless retention may expire it.
//! - A group's offset never passes such a message before the group was given it.
//! - No two clients trust one lock at once.
//! - A deleted topic's messages never return.
//! - A popped message does not come again before its deadline or after its ack, and comes soon after its deadline.
//! - A recalled timer never fires, and one whose recall came too late has fired once.
//!
//! Nothing is excused unless a fault says so at the time that it strikes.

mod leases;
mod locks;
mod messages;
mod subscriptions;
mod topics;

use std::cell::RefCell;
use std::rc::Rc;

pub use self::leases::{Fate, Leases, Popped, Timer};
pub use self::locks::{LOCK_TRUST, Locks};
pub use self::messages::{Message, Messages};
pub use self::subscriptions::{Subscription, Subscriptions, TAGS};
pub use self::topics::{Life, TopicState, Topics};
use crate::plan::Plan;
use crate::world::World;

/// Groups, topics and queues go by their places in the plan.
pub struct Checker {
    pub world: Rc<World>,
    pub plan: Plan,
    pub messages: RefCell<Messages>,
    pub subscriptions: RefCell<Vec<Subscriptions>>,
    pub topics: RefCell<Topics>,
    pub locks: RefCell<Locks>,
    pub leases: RefCell<Leases>,
}

impl Checker {
    pub fn new(world: &Rc<World>, plan: Plan) -> Rc<Self> {
        let subscriptions = plan.groups.iter().map(|_| Subscriptions::default());
        Rc::new(Self {
            world: world.clone(),
            messages: RefCell::default(),
            subscriptions: RefCell::new(subscriptions.collect()),
            topics: RefCell::default(),
            locks: RefCell::default(),
            leases: RefCell::default(),
            plan,
        })
    }
}
