//! Links over InfiniBand and RoCE v2.
