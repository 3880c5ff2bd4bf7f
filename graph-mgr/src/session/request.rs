//! What a caller asks of a step, as the key of its plan.

use rondel_partition::Request;
use rondel_refmap::Equivalent;
use rondel_tensor::DType;

/// The borrowed form, which finds a plan without copying a name.
#[derive(Clone, Copy, Hash)]
pub(super) struct Names<'a> {
    pub feeds: &'a [(&'a str, DType)],
    /// Those of the feeds, if replicas need them and they are known. Otherwise there are none.
    pub ranks: &'a [usize],
    pub fetches: &'a [&'a str],
    pub targets: &'a [&'a str],
}

/// The owned form, which hashes as the borrowed one does.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct OwnedNames {
    feeds: Vec<(String, DType)>,
    ranks: Vec<usize>,
    fetches: Vec<String>,
    targets: Vec<String>,
}

impl Names<'_> {
    pub fn request(self) -> Request {
        let mut request = Request::new();
        for (tensor, dtype) in self.feeds {
            request = request.feed(tensor, *dtype);
        }
        for tensor in self.fetches {
            request = request.fetch(tensor);
        }
        for node in self.targets {
            request = request.target(node);
        }
        request
    }

    pub fn into_owned(self) -> OwnedNames {
        OwnedNames {
            feeds: self.feeds.iter().map(|&(tensor, dtype)| (tensor.into(), dtype)).collect(),
            ranks: self.ranks.into(),
            fetches: self.fetches.iter().map(|&tensor| tensor.into()).collect(),
            targets: self.targets.iter().map(|&node| node.into()).collect(),
        }
    }
}

impl Equivalent<OwnedNames> for Names<'_> {
    fn equivalent(&self, owned: &OwnedNames) -> bool {
        let owned_feeds = owned.feeds.iter().map(|(tensor, dtype)| (&**tensor, *dtype));
        self.feeds.iter().copied().eq(owned_feeds)
            && self.ranks == owned.ranks
            && self.fetches == owned.fetches
            && self.targets == owned.targets
    }
}
