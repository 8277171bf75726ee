//! HTTP under `--hold`: says where messages end, and keeps a response's indicator back with it.

use std::io;

use pacer_abi::Name;

use super::conversation::{Conversation, Cue};
use super::refuse;
use crate::hold::{Gate, Protocol};

/// A flow's traffic indicators.
pub(crate) trait Classes {
    /// The class that a cue names.
    fn find(&self, cue: Cue<'_>) -> Option<Name>;
    fn give(&self, class: Name);
}

pub(crate) struct Held<C> {
    classes: C,
    conversation: Conversation,
    /// The tunnel's class.
    own: Option<Name>,
    /// The path of the request that is arriving.
    path: Vec<u8>,
}

impl<C: Classes> Held<C> {
    pub(crate) fn new(classes: C, own: Option<Name>) -> Self {
        Self { classes, conversation: Conversation::new(), own, path: Vec::new() }
    }

    /// Follows bytes from the client, or with `output` from the server.
    fn follow(&mut self, bytes: &[u8], output: Option<&mut Vec<u8>>, gate: &mut Gate<'_>) -> io::Result<()> {
        let (Self { classes, conversation, own, path }, is_secret) = (self, output.is_some());
        let mut cue = |cue: Cue<'_>| {
            match cue {
                Cue::Path(target) => target.clone_into(path),
                Cue::Header(_) => {}
                // A header's class may be secret, so it never chooses the request type.
                Cue::Asked => {
                    gate.expect(path, classes.find(Cue::Path(path)).or(*own));
                    path.clear();
                }
                Cue::Answered(length) => gate.complete(length),
            }
            match classes.find(cue) {
                // Whether an indicator is in time would show when the server gave it.
                class if is_secret => gate.name(class),
                Some(class) => classes.give(class),
                None => {}
            }
        };
        match output {
            Some(output) => conversation
                .handle_response(bytes, output, &mut cue)
                .map_err(|fault| refuse("response", fault)),
            None => conversation.handle_request(bytes, &mut cue).map_err(|fault| refuse("request", fault)),
        }
    }
}

impl<C: Classes> Protocol for Held<C> {
    fn request(&mut self, bytes: &[u8], gate: &mut Gate<'_>) -> io::Result<()> {
        self.follow(bytes, None, gate)?;
        gate.set_asking(self.conversation.is_inside_request());
        Ok(())
    }

    fn response(&mut self, bytes: &[u8], gate: &mut Gate<'_>) -> io::Result<()> {
        let mut output = Vec::new();
        let followed = self.follow(bytes, Some(&mut output), gate);
        gate.push(&output);
        followed
    }

    fn end(&mut self) -> io::Result<()> {
        self.conversation.handle_response_end().map_err(|fault| refuse("response", fault))
    }

    fn indicate(&mut self, class: Name) {
        self.classes.give(class);
    }
}
