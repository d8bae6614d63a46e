//! Asking a name server where a topic's queues are.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::signal::Semaphore;

use crate::net::Client;
use crate::protocol::body::TopicRouteData;
use crate::protocol::{Request, RequestCode, ResponseCode};
use crate::tls::Tls;

/// The consumer that asks waits for 3 s, which leaves time to try a second name server.
const NAME_SERVER_WAIT: Duration = Duration::from_secs(1);

/// One core's connection to whichever name server answers.
pub struct RouteFinder {
    client: RefCell<Option<Rc<Client>>>,
    dialling: Semaphore,
}

impl Default for RouteFinder {
    fn default() -> Self {
        Self {
            client: RefCell::default(),
            dialling: Semaphore::new(1),
        }
    }
}

impl RouteFinder {
    /// `None` if the topic has no route. `name_servers` is awaited only if a connection has to be made.
    pub async fn find(
        &self,
        tls: &Tls,
        name_servers: impl Future<Output = Vec<String>>,
        topic: &str,
    ) -> Result<Option<TopicRouteData>, String> {
        let request = Request::new(RequestCode::GET_ROUTEINFO_BY_TOPIC).field("topic", topic);
        let client = self.connect(tls, name_servers).await?;
        let answer = client.call(&request, NAME_SERVER_WAIT).await;
        let answer = answer.map_err(|error| {
            client.close();
            format!("the name server {}: {error}", client.peer())
        })?;
        if answer.response_code() == ResponseCode::TOPIC_NOT_EXIST {
            return Ok(None);
        }
        let answer = answer.success().map_err(|refusal| refusal.remark)?;
        answer
            .json_body()
            .map(Some)
            .map_err(|error| error.to_string())
    }

    async fn connect(
        &self,
        tls: &Tls,
        name_servers: impl Future<Output = Vec<String>>,
    ) -> Result<Rc<Client>, &'static str> {
        let _turn = self.dialling.acquire().await;
        let open = self.client.borrow().clone().filter(|it| !it.is_closed());
        if let Some(client) = open {
            return Ok(client);
        }
        for address in name_servers.await {
            if let Ok(client) = Client::dial(&address, NAME_SERVER_WAIT, tls).await {
                return Ok(self.client.borrow_mut().insert(Rc::new(client)).clone());
            }
        }
        Err("the broker reaches no name server, so it cannot know the topic's queues")
    }
}
