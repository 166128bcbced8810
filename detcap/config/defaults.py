"""detcap's config keys and their defaults."""

from detectron2.config import CfgNode as CN

from .files import silence_telemetry


def add_detcap_config(cfg: CN) -> None:
    """Add detcap's keys to a Detectron2 config. Keys that it already has keep their values."""
    _add_missing(cfg, _defaults())
    silence_telemetry()  # before the config's file is opened


def _add_missing(cfg: CN, defaults: CN) -> None:
    for key, value in defaults.items():
        if key not in cfg:
            cfg[key] = value
        elif isinstance(value, CN):
            _add_missing(cfg[key], value)


def _defaults() -> CN:
    cfg = CN({key: {} for key in ("MODEL", "INPUT", "DATASETS", "DATALOADER", "SOLVER", "TEST")})

    caption = cfg.MODEL.CAPTION = CN()
    # Names in CAPTION_HEADS_REGISTRY: "NBT", "CGO", "UpDown". The first picks the best checkpoint.
    caption.HEADS = ["NBT"]
    # Where the heads start, beside the detector of MODEL.WEIGHTS: "layout", an export or a
    # checkpoint, which also gives their sizes and language; or "new". Empty: from MODEL.WEIGHTS.
    caption.WEIGHTS = ""
    # For heads that the other keys cannot describe, such as two of different sizes: {NAME, TYPE,
    # the registered class, and ARGUMENTS of its constructor} each. Saved heads bring their own.
    caption.HEAD_ARGUMENTS = []
    # Where boxes come from: "detector", "ground_truth" (NBT's oracle) or "none".
    caption.SOURCE = "detector"
    # Train the heads alone, as both papers do.
    caption.FREEZE_DETECTOR = False
    # Folder in which a frozen detector's output is kept, so that it sees each photo once.
    caption.FEATURE_CACHE = ""
    # Keep its feature maps in an eighth of the space, and less exactly.
    caption.COMPACT_CACHE = False
    # What the meta-architecture "CaptionedDetector" wraps: another one, such as "RetinaNet"; a
    # DETR as "hf://owner/name" or as the folder of its files; or a name in DETECTOR_REGISTRY.
    # "GivenBoxes" is no detector at all: heads train on annotation files alone.
    caption.DETECTOR = ""
    # The DETR with which the detector "DetrOnDemand" finds boxes for inputs that bring none.
    caption.DETR = "hf://facebook/detr-resnet-50"
    # A SigLIP or DINOv2 as "hf://owner/name" or as a folder. It gives a frozen detector the
    # feature map "siglip" or "dinov2".
    caption.FEATURES = ""
    # The model's language as JSON, from `Language.to_json`. Empty: that of MODEL.WEIGHTS, or else
    # one counted from DATASETS.TRAIN.
    caption.LANGUAGE = ""
    # Factor on the caption gradients that enter the backbone.
    caption.GRAD_SCALE = 0.1
    # Ground-truth boxes join an image's detections with a chance that falls from 1 to 0 over
    # this many iterations, so that heads learn while the detector is still poor.
    caption.GT_TOP_UP_ITERS = 0
    # Words per caption, in training and search.
    caption.MAX_LENGTH = 20
    # Captions per image and step; drawn at random where an image has more.
    caption.CAPTIONS_PER_IMAGE = 5
    # 1 is greedy search.
    caption.BEAM_SIZE = 3
    # In search, taken from the log-probability of a word that the sentence has already (except
    # words like "a"), and added to that of every word. Small models repeat themselves and stop
    # early. Neither counts towards a caption's score.
    caption.REPEAT_PENALTY = 0.0
    caption.WORD_BONUS = 0.0
    # False: a search uses no word for a gender unless it is asked to. For heads without pixels,
    # which could only guess.
    caption.GENDERED = True
    # Captions per image from UpDown, or from any other SequenceHead: the best of its beams.
    caption.TOP_BEAMS = 1

    # A name in TOKENIZER_REGISTRY. "written": a new model writes as its training captions do.
    # "words": in lower case and without punctuation, as in the papers.
    caption.TOKENIZER = "written"
    # A word enters the vocabulary when the training captions use it this often.
    caption.MIN_WORD_COUNT = 6
    # File of fine-grained names, one category a line. Empty: derive it from the class names.
    caption.LEXICON = ""
    # Path or URL of GloVe vectors, as text or zip. Empty: learn every label vector.
    caption.WORD_VECTORS = ""
    caption.WORD_DIM = 300
    # Classes for novel-object experiments: an image with a caption that names one is kept
    # from the caption losses and the vocabulary, but still trains the detector and classifier.
    caption.HELD_OUT = []
    # [class, similar class] pairs: the decoder reads the second and the first is printed.
    caption.SUBSTITUTES = []

    # Detector code: "fixed" (fixed-shape), "stock" (Detectron2's own), or "auto", which is
    # "fixed" where the detector allows it, except in training without CUDA graphs.
    caption.DETECTOR_PATH = "auto"
    # Replay the fixed-shape path as a CUDA graph, in training and at inference.
    caption.CUDA_GRAPH = True
    # "fp32", "bf16", "fp16" (inference only) or "auto". With "auto", a GPU trains in bf16 and
    # infers in fp16; a CPU trains in fp32, and infers in bf16 if it has instructions for that.
    # "int8" is for inference on a CPU; a training run takes "auto" in its place.
    caption.PRECISION = "auto"
    # For a `Captioner` over the usual DETR: "auto" means int8 on an x86 CPU.
    caption.CPU_INT8 = False
    # For "int8": a folder or glob of photos like those to come, of which 16 are used. Empty: the
    # first 16 photos that the model is given.
    caption.CALIBRATION = ""
    # Boxes that enter the fixed-shape final NMS. A batch that needs more reruns on "stock".
    caption.NMS_CANDIDATES = 2048

    regions = caption.REGIONS = CN()
    # Feature map to pool: an output of the backbone, or of the network under its FPN. Empty: the
    # heads see classes, boxes and scores, but no pixels.
    regions.IN_FEATURE = "res5"
    # The width of the features in DATASETS.REGION_FEATURES.
    regions.CHANNELS = 2048
    # N in NBT: regions per image.
    regions.MAX_PER_IMAGE = 100
    regions.SCORE_THRESH = 0.5
    # At inference a region must reach this too, so that fewer wrong boxes become words.
    regions.SCORE_THRESH_TEST = 0.0
    regions.NMS_THRESH = 0.3
    # Side of the grid pooled over the whole image (K in NBT is its square).
    regions.GRID_SIZE = 16
    # At inference, only detections of these classes become regions. Empty: all.
    regions.CLASSES = []

    decoder = caption.DECODER = CN()
    # A name in DECODER_REGISTRY: the papers' "UpDownDecoder", or "TransformerDecoder".
    decoder.NAME = "UpDownDecoder"
    # The Transformer's depth and its heads of attention. Its EMBED_DIM is its HIDDEN_DIM.
    decoder.LAYERS = 3
    decoder.ATTENTION_HEADS = 4
    decoder.EMBED_DIM = 512
    # d in NBT: both LSTMs, and the projected regions.
    decoder.HIDDEN_DIM = 1024
    # m in NBT: attention and pointer.
    decoder.ATTENTION_DIM = 512
    decoder.LOCATION_DIM = 300
    decoder.DROPOUT = 0.5
    # On the backbone's channels. It keeps a head from learning a few thousand photos by heart.
    decoder.FEATURE_DROPOUT = 0.0

    tagger = caption.TAGGER = CN()
    # How many of the vocabulary's first words a frozen tagger predicts from the whole image's
    # features. 0: there is none. projects/starter fits one, and these sizes go with its weights.
    tagger.WORDS = 0
    tagger.HIDDEN_DIM = 384
    # How many of its best words the decoders attend to.
    tagger.PROMPTS = 16
    # In search, the factor on a word's cost for being unlikely in the photo.
    tagger.DOUBT_COST = 0.0
    # The log-odds that the tagger must give a gender before a search may use its words.
    tagger.GENDER_MARGIN = 1.75

    namer = caption.NAMER = CN()
    # How many embedded names a model with a tagger holds, for subjects that its heads cannot name.
    # 0: none. projects/starter embeds them, and this size goes with those weights.
    namer.COUNT = 0
    # The best name is used if those that the heads lack have this share of the softmax over all
    # the names. 1: none ever is.
    namer.THRESH = 0.7

    critic = caption.SELF_CRITICAL = CN()
    # The heads that learn from rewards for their own samples. Any others then stay as they are.
    critic.HEADS = []
    # Captions drawn per image. Their mean reward is the baseline.
    critic.SAMPLES = 5
    # Under 1, samples lie nearer to what a beam search finds, and a short run gains more.
    critic.TEMPERATURE = 0.6
    # A name in REWARD_REGISTRY. Empty: CIDEr-D (0 to 10), less these costs for each object that
    # is absent from the image, for each that is not grounded on a true box, and for a tagger's
    # doubt of the words that no reference has.
    critic.REWARD = ""
    critic.ABSENT_COST = 0.35
    critic.UNGROUNDED_COST = 0.25
    critic.DOUBT_COST = 0.1

    nbt = caption.NBT = CN()
    # Which true regions of its class a slot learns to point at: "all" alike, as in the paper, or
    # the "largest" that the caption has not named yet, which makes the pointer surer.
    nbt.TARGETS = "all"
    # Regions that each caption must mention, 0 to 3: the paper's T1 and T2 are 1 and 2.
    nbt.CONSTRAINTS = 0
    # "all": the best regions. "unique": the best of distinct classes that score above
    # CONSTRAINT_THRESH. "novel": likewise, among classes that no training caption named.
    nbt.CONSTRAINT_MODE = "unique"
    nbt.CONSTRAINT_THRESH = 0.8

    cgo = caption.CGO = CN()
    # Guides for inputs that bring none: "classifier", "detector", "none", or for experiments the
    # classes of the "ground_truth" boxes or of the reference "captions".
    cgo.GUIDE_SOURCE = "classifier"
    # k: one caption for each of the k likeliest objects. 0: one caption, by the rule with p_o.
    cgo.TOP_K = 0
    # p_o: an object that training captions named guides only above this probability.
    cgo.P_O = 0.9
    # Captions per guide, 1 to 4. The n-th adds the n - 1 likeliest other objects to S.
    cgo.VARIANTS = 1
    # What the classifier learns from: "boxes" or "captions".
    cgo.CLASSIFIER_LABELS = "boxes"
    # Validation set on which training fits the per-class thresholds. Empty: they stay at 0.5.
    cgo.THRESHOLD_DATASET = ""

    # Image sides are padded in steps of this size. 32 pads as Detectron2 does for an FPN; larger
    # steps mean fewer CUDA graphs.
    cfg.INPUT.PAD_STEP = 32
    # In training without pixels, the misses, false boxes and scores that true boxes are given:
    # "detr", a file from tools/fit_box_noise.py, or "" for none.
    cfg.INPUT.BOX_NOISE = "detr"

    # Data sets: {NAME, CAPTIONS, IMAGES, INSTANCES (optional), ...} each; see docs/data.md.
    cfg.DATASETS.DECLARE = []
    # Data sets that join training without their pixels, beside cached photos.
    cfg.DATASETS.TRAIN_LAYOUTS = ()
    # What gives those images features: a name in LAYOUT_FEATURES_REGISTRY, or "" for none. This
    # one is registered by projects/starter.
    cfg.DATASETS.LAYOUT_FEATURES = "FeatureSimulator"
    # Folder for the relative paths in DECLARE.
    cfg.DATASETS.ROOT = ""
    # One COCO results file per entry of DATASETS.TEST; its boxes replace the detector's.
    cfg.DATASETS.DETECTION_FILES_TEST = ()
    # Likewise for DATASETS.TRAIN: the boxes that the heads train on.
    cfg.DATASETS.DETECTION_FILES_TRAIN = ()
    # Names for the class numbers in those files: a file with one a line, or "coco".
    cfg.DATASETS.DETECTION_CLASSES = ""
    # Training leaves out the images that are evaluated. True keeps them, to score the training set.
    cfg.DATASETS.KEEP_TEST_IMAGES = False
    # For projects/bottom_up: region features, as TSV files or folders of .npz files.
    cfg.DATASETS.REGION_FEATURES = ()

    # Training images that may be skipped because they cannot be read. One more ends the run.
    cfg.DATALOADER.MAX_UNREADABLE = 100

    # "SGD" or "AdamW". Detectron2's other SOLVER keys apply to the detector.
    cfg.SOLVER.DETECTOR_OPTIMIZER = "SGD"
    # A detector that starts from trained weights is frozen from this iteration on. 0: never.
    cfg.SOLVER.DETECTOR_STOP_ITER = 0
    # Each process splits its share of IMS_PER_BATCH into this many passes, to save memory.
    cfg.SOLVER.ACCUMULATION_STEPS = 1
    # How many of IMS_PER_BATCH come from DATASETS.TRAIN_LAYOUTS.
    cfg.SOLVER.LAYOUTS_PER_BATCH = 0
    # Steps with a non-finite loss or gradient are skipped; this many in a row end the run.
    cfg.SOLVER.MAX_SKIPPED_STEPS = 10
    # Training ends once this many evaluations in a row bring no better CIDEr. 0: never.
    cfg.SOLVER.PATIENCE = 0
    # Of the numbered checkpoints, one every CHECKPOINT_PERIOD, only the last so many stay. 0: all.
    cfg.SOLVER.CHECKPOINTS_KEPT = 2
    solver = cfg.SOLVER.CAPTION = CN()
    # The heads use AdamW, which is the papers' Adam while WEIGHT_DECAY is 0.
    solver.BASE_LR = 5e-4
    solver.WEIGHT_DECAY = 0.0
    # Largest gradient norm of each head, or part of one. 0: no clipping.
    solver.CLIP_NORM = 0.1
    # The rate falls by GAMMA every DECAY_PERIOD iterations. 0: follow the detector's schedule.
    solver.DECAY_PERIOD = 0
    solver.GAMMA = 0.8
    # Own schedules for heads or their parts, such as "CGO.left": {NAME, and any of BASE_LR,
    # DECAY_PERIOD, GAMMA, STOP_ITER} each.
    solver.PARTS = []

    cfg.TEST.IMS_PER_BATCH = 1
    # A checkpoint whose box AP is this much under that before training is never the best.
    cfg.TEST.MAX_AP_DROP = 0.5
    # "SPICE" may be added; it needs Java 8 and CoreNLP.
    cfg.TEST.CAPTION_METRICS = ["BLEU", "METEOR", "ROUGE-L", "CIDEr"]
    # The names by which CHAIR and the other object metrics find classes. Empty: the model's.
    cfg.TEST.LEXICON = ""
    # A captions file whose document frequencies CIDEr uses. Empty: those of the scored images.
    cfg.TEST.DOCUMENT_FREQUENCIES = ""
    # Write gallery.html with this many images, the worst by CIDEr first.
    cfg.TEST.GALLERY = 0
    # The rows of a table, each an evaluation of the best checkpoint after training:
    # {NAME, and optionally SET: [KEY, VALUE, ...]} each.
    cfg.TEST.ROWS = []
    # The data set that the rows are evaluated on.
    cfg.TEST.ROWS_DATASET = ""
    return cfg
