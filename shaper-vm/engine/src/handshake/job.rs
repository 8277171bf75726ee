//! Key agreement, in jobs that the caller runs away from the transmitter.

use alloc::boxed::Box;
use alloc::sync::Arc;

use pacer_plan::{KeyId, Room, Terms};
use snow::HandshakeState;

use super::credential::{self, Proved, Renewal};
use super::message::{Hello, Welcome};
use super::session::BoxedSession;
use super::terms::{Parameters, Refusal};
use super::{Destination, EntryId, shared_key};
use crate::TenantId;
use crate::directory::Directory;
use crate::keys::{Chains, Generations, Secret};
use crate::wire::kind;

/// More stack than a job uses.
const JOB_STACK: usize = 32 << 10;

/// The work of a [`Job`].
pub(crate) enum Task {
    WriteHello {
        to: Arc<Destination>,
        parameters: Parameters,
        renewal: Option<Renewal>,
    },
    /// Read a hello under a shared key, and answer it.
    AnswerHello {
        hello: Hello,
        key: KeyId,
        directory: Arc<Directory>,
        parameters: Parameters,
        room: Room,
    },
    /// Read a hello with a credential, for the server key with this number.
    ProveHello {
        hello: Hello,
        issuer: usize,
        directory: Arc<Directory>,
    },
    ReadWelcome {
        state: Box<HandshakeState>,
        welcome: Welcome,
        parameters: Parameters,
        is_renewal: bool,
    },
}

pub(crate) enum TaskResult {
    HelloWritten(Hello, Box<HandshakeState>),
    HelloAnswered(Welcome, Result<(Terms, BoxedSession), Refusal>),
    HelloProved(Proved),
    WelcomeRead(Terms, BoxedSession),
    Renewed(Box<Chains>, Generations),
    RefusalRead(Refusal),
    /// The message was not authentic. A client gets its state back, to wait for the real one.
    Failed(Option<Box<HandshakeState>>),
}

/// A step of key agreement, which takes up to a few hundred microseconds.
pub struct Job {
    pub(crate) tenant: TenantId,
    pub(crate) entry: EntryId,
    pub(crate) task: Task,
}

/// The result of a [`Job`], for [`Engine::finish`](crate::Engine::finish).
pub struct Outcome {
    pub(crate) tenant: TenantId,
    pub(crate) entry: EntryId,
    pub(crate) result: TaskResult,
}

impl Job {
    /// Does the work. `entropy` must be fresh from the operating system or the processor, and `date` is the time in
    /// seconds since 1970.
    pub fn run_at(self, date: u64, entropy: [u8; 32]) -> Outcome {
        self.run_and_wipe(Some(date), entropy)
    }

    /// Like [`run_at`](Self::run_at), for a caller that does not know the date. Only shared keys work.
    pub fn run(self, entropy: [u8; 32]) -> Outcome {
        self.run_and_wipe(None, entropy)
    }

    fn run_and_wipe(self, date: Option<u64>, entropy: [u8; 32]) -> Outcome {
        let result = self.task.run(date, &Secret(entropy)).unwrap_or(TaskResult::Failed(None));
        zeroize::zeroize_stack::<JOB_STACK>();
        Outcome { tenant: self.tenant, entry: self.entry, result }
    }
}

impl Task {
    #[inline(never)] // Keeps its copies of keys in the part of the stack that its caller wipes.
    fn run(self, date: Option<u64>, entropy: &Secret) -> Option<TaskResult> {
        match self {
            Self::WriteHello { to, parameters, renewal } => match &to.identity {
                None => shared_key::write_hello(&to.secret, to.class, &parameters, entropy),
                Some(identity) => {
                    let greeting = credential::greeting(identity, to.class, &parameters, renewal, date?);
                    credential::write_hello(&identity.server, &to.secret, &greeting, entropy)
                }
            },
            Self::AnswerHello { hello, key, directory, parameters, room } => {
                shared_key::answer_hello(&hello, key, &directory, &parameters, room, entropy)
            }
            Self::ProveHello { hello, issuer, directory } => {
                credential::read_hello(&hello, directory.issuers().nth(issuer)?, date?, entropy)
            }
            Self::ReadWelcome { state, welcome, parameters, is_renewal } => match welcome.0[0] {
                kind::WELCOME => Some(shared_key::read_welcome(state, &welcome, &parameters, entropy)),
                _ => credential::read_welcome(state, welcome, is_renewal, &parameters, entropy),
            },
        }
    }
}
