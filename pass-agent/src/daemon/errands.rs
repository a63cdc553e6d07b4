//! What the engine needs from etcd: nonces claimed, and slices leased and given back.

use std::{collections::HashMap, rc::Rc, time::Duration};

use anyhow::Result;
use pass_common::{
    reason::{Reason, Refusal},
    record::{Draw, News, Pot},
};
use tokio::{
    sync::{Mutex, mpsc::UnboundedReceiver},
    task::spawn_local,
    time::sleep,
};

use crate::{
    engine::{Errand, Jobs, Matter},
    fleet::Fleet,
};

/// A slice that nothing was drawn from for this long goes back.
const IDLE: Duration = Duration::from_secs(1);

pub struct Errands {
    fleet: Rc<Fleet>,
    jobs: Jobs,
    /// One of them for each pot. etcd always counts at least what the ledger holds: a slice grows
    /// there first, and shrinks here first.
    turns: [Mutex<()>; 64],
}

impl Errands {
    pub fn start(fleet: Rc<Fleet>, jobs: Jobs, mut queue: UnboundedReceiver<Errand>) {
        let errands = Rc::new(Self { fleet, jobs, turns: std::array::from_fn(|_| Mutex::new(())) });
        spawn_local(errands.clone().give_back_idle());
        spawn_local(async move {
            while let Some(errand) = queue.recv().await {
                spawn_local(errands.clone().run(errand));
            }
        });
    }

    async fn run(self: Rc<Self>, errand: Errand) {
        let (matter, result) = match errand {
            Errand::Claim(claim) => {
                let result = self.fleet.claim(claim).await.map_err(unreachable).flatten();
                (Matter::Nonce(claim.nonce), Some(result))
            }
            Errand::Slice(draw) => {
                (Matter::Pot(draw.pot), self.lease(draw).await.err().map(unreachable).map(Err))
            }
        };
        drop(self.jobs.send(move |engine| engine.finish_errand(matter, result)));
    }

    /// If the pot has no room, the ledger learns what the others hold, and the decision refuses.
    async fn lease(&self, draw: Draw) -> Result<()> {
        let (pot, _turn) = (draw.pot, self.turn(draw.pot).lock().await);
        let Some((drawn, held)) = self.jobs.call(move |engine| engine.shortfall(&draw)).await?
        else {
            return Ok(());
        };
        let choose = |elsewhere| draw.slice(drawn, elsewhere).unwrap_or(drawn).max(held);
        match self.fleet.hold(pot, choose).await {
            Ok(slice) => {
                self.jobs
                    .call(move |engine| engine.note(News::Slice { pot, slice: Some(slice) }))
                    .await
            }
            // It may have taken effect all the same, and then must go back.
            Err(error) => self.jobs.call(move |engine| engine.give_up(pot)).await.and(Err(error)),
        }
    }

    async fn give_back_idle(self: Rc<Self>) -> Result<()> {
        let mut before = HashMap::new();
        loop {
            sleep(IDLE).await;
            let now = self.jobs.call(|engine| engine.open_pots()).await?;
            for (pot, _) in now.iter().filter(|(pot, drawn)| before.get(*pot) == Some(*drawn)) {
                if self.give_back(*pot).await.is_err() {
                    break;
                }
            }
            before = now;
        }
    }

    async fn give_back(&self, pot: Pot) -> Result<()> {
        let _turn = self.turn(pot).lock().await;
        let give_up = move |engine: &mut crate::engine::Engine| {
            engine.is_in_contact().then(|| engine.give_up(pot))
        };
        let Some(drawn) = self.jobs.call(give_up).await? else { return Ok(()) };
        self.fleet.hold(pot, |_| drawn).await?;
        self.jobs.call(move |engine| engine.close_pot(pot, drawn)).await
    }

    fn turn(&self, pot: Pot) -> &Mutex<()> {
        &self.turns[pot.key.short() as usize % self.turns.len()]
    }
}

fn unreachable(error: anyhow::Error) -> Refusal {
    Reason::InvalidExecutionContext
        .because(format_args!("this needs the fleet: {error:#}; try again"))
}
