//! Putting in force what the fleet's nodes have published.

use anyhow::{Context as _, Result};
use etcd_client::KeyValue;
use pass_common::{
    reason::{Reason, Refusal},
    record::{News, Revoked, Update},
};

use super::Flows;
use crate::{
    engine::Engine,
    fleet::{Fact, Fleet, Published},
    installed,
    mandate_file::{self, Variables},
    protocol::{Source, UpdateSession},
};

impl Flows {
    /// Once this returns, they are in the kernel and on disk. After a failure they all come again,
    /// which is harmless. A newcomer's sessions were not meant by what came before it.
    pub async fn follow(
        &self,
        fleet: &Fleet,
        entries: &[KeyValue],
        since: i64,
        revision: i64,
    ) -> Result<()> {
        let published = entries.iter().map(Published::read).collect::<Result<Vec<_>>>()?;
        // Or each try would record the revocations again, out of the log's reserve.
        if published.iter().any(|one| !matches!(one.fact, Fact::Revocation(_) | Fact::Distrust(_)))
        {
            self.jobs.call(|engine| engine.require_room()).await??;
        }
        let mut queued = Vec::new();
        for (entry, Published { node, fact }) in entries.iter().zip(published) {
            let is_own = node == fleet.node;
            let result = match fact {
                fact if entry.mod_revision() < since && fact.is_passing() => Ok(()),
                Fact::Resumption(mandate) => self.resume(mandate).await.map(drop),
                Fact::Amendment { name, source } => self.amend(&name, source).await,
                Fact::Mandate { name, source } => {
                    self.plan(move |planner| {
                        installed::share(&planner.paths, &name, source.as_ref())
                    })
                    .await??;
                    Ok(())
                }
                // These go to the engine in order, and many share a flush.
                fact => {
                    queued.push(self.jobs.send(move |engine| take_in(engine, fact, is_own)));
                    continue;
                }
            };
            excuse(result)?;
        }
        for result in queued {
            excuse(result.await.context("the daemon is stopping")?)?;
        }
        self.jobs.call(move |engine| engine.note(News::Applied(revision))).await?;
        self.settled(Ok(())).await
    }

    /// Nobody is here to see a failure, so a session that cannot have the new mandate loses its passes.
    async fn amend(&self, name: &str, source: Source) -> Result<()> {
        let sessions = self.jobs.call(|engine| engine.list_sessions()).await?;
        for session in sessions
            .iter()
            .filter(|session| session.open && session.mandate.as_deref() == Some(name))
        {
            let amended = async {
                let (session, mandate) = (
                    session.id.to_string(),
                    Some(mandate_file::load_source(&source, &Variables::of(session))?),
                );
                self.update_session(UpdateSession {
                    session,
                    mandate,
                    reinstate: false,
                    update: Update::default(),
                })
                .await
            };
            if let Err(error) = amended.await {
                tracing::error!(
                    "the session {} cannot take its amended mandate: {error:#}",
                    session.name
                );
                let revoked = Revoked::Session(session.id.clone());
                self.jobs.call(|engine| engine.follow_revocation(revoked, false)).await?;
            }
        }
        Ok(())
    }
}

fn take_in(engine: &mut Engine, fact: Fact, is_own: bool) -> Result<()> {
    match fact {
        Fact::Revocation(revoked) => engine.follow_revocation(revoked, is_own),
        Fact::Credential(signed) => drop(engine.add_credential(signed)?),
        Fact::Price(price) => engine.state_price(price)?,
        Fact::Issuer(issuer) => engine.note(News::Issuer(issuer)),
        Fact::Distrust(key) => engine.note(News::Distrusted(key)),
        Fact::Resumption(_) | Fact::Amendment { .. } | Fact::Mandate { .. } => {}
    }
    Ok(())
}

/// A fact that would grant something, and that this node refuses, holds up none after it. A full
/// disk is no refusal.
fn excuse(result: Result<()>) -> Result<()> {
    let is_full = |error: &anyhow::Error| {
        error
            .downcast_ref::<Refusal>()
            .is_some_and(|refusal| refusal.reason == Reason::ReceiptUnavailable)
    };
    match result {
        Err(error) if !is_full(&error) => {
            tracing::warn!("this node does not take what the fleet has published: {error:#}");
            Ok(())
        }
        result => result,
    }
}
