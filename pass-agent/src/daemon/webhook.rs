//! Tells the configured URLs of each new review item. One that answers with a signed ruling decides
//! it, as an outside verifier does. Any other answer, or none, decides nothing.

use std::{rc::Rc, time::Duration};

use anyhow::Result;
use pass_common::{pass, statement::Statement};
use tokio::{sync::Semaphore, task::spawn_blocking};

use super::poster;
use crate::{api::Flows, config::Config, protocol::Ruled};

/// How long to wait before each attempt.
const ATTEMPTS: [Duration; 4] =
    [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(10), Duration::from_mins(1)];
static AT_ONCE: Semaphore = Semaphore::const_new(16);

pub async fn notify(flows: Rc<Flows>, url: String, signed: Statement) {
    let body = serde_json::to_vec(&signed).expect("a statement is plain JSON");
    for pause in ATTEMPTS {
        tokio::time::sleep(pause).await;
        let (_turn, url, body) = (AT_ONCE.acquire().await, url.clone(), body.clone());
        let config = flows.planner.config.borrow().clone();
        match spawn_blocking(move || post(&config, &url, &body)).await.map_err(Into::into).flatten()
        {
            Ok(answer) => {
                if let Ok(ruling) = Statement::parse(&answer)
                    && let Err(error) = flows.rule(Ruled::Signed(ruling)).await
                {
                    tracing::warn!("a webhook's ruling does not count: {error:#}");
                }
                return;
            }
            // Not the URL, which often holds a secret.
            Err(error) => tracing::warn!("a webhook was not told of a review: {error}"),
        }
    }
}

fn post(config: &Config, url: &str, body: &[u8]) -> Result<Vec<u8>> {
    let mut response =
        poster::agent(config, url).post(url).content_type("application/json").send(body)?;
    Ok(response
        .body_mut()
        .with_config()
        .limit(pass::MAX_SIZE as u64)
        .read_to_vec()
        .unwrap_or_default())
}
