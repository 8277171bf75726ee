//! HTTP under `--hold`: tells the queue where messages end, and holds a response's indicator back with it.

use std::collections::VecDeque;
use std::io;
use std::task::Poll;

use pacer_abi::Name;

use super::parser::{Event, Parser};
use crate::hold::{HoldQueue, Protocol};

/// A flow's traffic indicators.
pub(crate) trait Indicators {
    /// The class that an event names, if any.
    fn classify(&self, event: Event<'_>) -> Option<Name>;
    fn indicate(&self, class: Name);
}

pub(crate) struct HeldHttp<I> {
    indicators: I,
    parser: Parser,
    tunnel_class: Option<Name>,
    /// The path of the request that is arriving.
    path: Vec<u8>,
}

impl<I: Indicators> HeldHttp<I> {
    pub(crate) fn new(indicators: I, tunnel_class: Option<Name>, identity: Option<String>) -> Self {
        Self { indicators, parser: Parser::new(identity), tunnel_class, path: Vec::new() }
    }

    /// Parses bytes from the client or, if there is an `output`, from the server.
    fn parse(
        &mut self,
        bytes: &[u8],
        output: Option<&mut Vec<u8>>,
        queue: &mut HoldQueue<'_>,
    ) -> io::Result<()> {
        let (Self { indicators, parser, tunnel_class, path }, is_response) = (self, output.is_some());
        let mut on_event = |event: Event<'_>| {
            match event {
                Event::RequestPath(target) | Event::UploadPath(target) => target.clone_into(path),
                Event::ClassHeader(_) | Event::NoDocument { .. } => {}
                // A header's class may be secret, so it never chooses the request type.
                Event::RequestEnd => {
                    queue.push_request(path, indicators.classify(Event::RequestPath(path)).or(*tunnel_class));
                    path.clear();
                }
                Event::ResponseEnd(length) => queue.end_response(length),
            }
            match indicators.classify(event) {
                // Given at once, an indicator would show when the server wrote it, by being in time or not.
                class if is_response => queue.set_class(class),
                Some(class) => indicators.indicate(class),
                None => {}
            }
        };
        match output {
            Some(output) => {
                parser.handle_response(bytes, output, &mut on_event).map_err(|error| error.reject("response"))
            }
            None => parser.handle_request(bytes, &mut on_event).map_err(|error| error.reject("request")),
        }
    }
}

impl<I: Indicators> Protocol for HeldHttp<I> {
    fn request(&mut self, bytes: &[u8], queue: &mut HoldQueue<'_>) -> io::Result<()> {
        self.parse(bytes, None, queue)?;
        queue.set_unframed_request(self.parser.is_inside_request());
        Ok(())
    }

    fn response(&mut self, bytes: &[u8], queue: &mut HoldQueue<'_>) -> io::Result<()> {
        let (mut output, may_be_clients_fault) = (Vec::new(), self.parser.has_unparsed_request());
        let result = self.parse(bytes, Some(&mut output), queue);
        queue.push(&output);
        if let (Err(error), true) = (&result, may_be_clients_fault) {
            queue.abort(error.kind().into());
        }
        result
    }

    fn forward(&mut self, bytes: &[u8], to_server: &mut VecDeque<u8>) {
        match self.parser.rewritten() {
            Some(rewritten) => to_server.append(rewritten),
            None => to_server.extend(bytes),
        }
    }

    fn poll_request_end(&self) -> Poll<io::Result<()>> {
        self.parser.poll_request_end().map_err(|error| error.reject("request"))
    }

    fn end(&mut self) -> io::Result<()> {
        self.parser.handle_response_end().map_err(|error| error.reject("response"))
    }

    fn indicate(&mut self, class: Name) {
        self.indicators.indicate(class);
    }
}
